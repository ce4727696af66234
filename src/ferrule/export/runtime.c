/* What stands in for Python in an exported library: checks of a call, its arena, and the threads.
 *
 * The text before this defines PUBLIC(name) and OWN(name), which add the library's prefixes;
 * SUPPORTED, which asks the processor; and MOST_THREADS and POOL_BYTES.
 */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HIDDEN __attribute__((visibility("hidden")))
#define UNUSED __attribute__((unused))

enum { DONE, BAD_SIZE, BAD_ARRAY, NO_MEMORY, BAD_PROCESSOR, BAD_THREADS };
enum { LINE = 64, STATUS_WORD = 3 };

struct call {
    int (*routine)(const void **addresses);
    const void **addresses; /* the last is to be the arena's */
    int count;
    const void **arrays; /* the caller's inputs and results, of so many bytes */
    const int64_t *bytes;
    int num_inputs, num_arrays;
    int first_status; /* added to the routine's own */
    int64_t shared_bytes, thread_bytes;
};

/* --- Sizes */

static UNUSED int64_t plus(int64_t a, int64_t b, int *status) {
    if (__builtin_add_overflow(a, b, &a) && !*status) *status = BAD_SIZE;
    return a;
}

static UNUSED int64_t times(int64_t a, int64_t b, int *status) {
    if (__builtin_mul_overflow(a, b, &a) && !*status) *status = BAD_SIZE;
    return a;
}

static UNUSED int64_t quotient(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static UNUSED int64_t positive(int64_t a) { return a > 0 ? a : 0; }

static UNUSED int64_t condition(int64_t slack, int failure, int *status) {
    if (slack < 0) *status = failure;
    return 0;
}

/* --- Threads. The pool's first word is their number. */

extern int64_t OWN(ferrule_pool)[] HIDDEN;
void OWN(ferrule_stop)(void) HIDDEN;

/* Calls read-lock it, since their arenas have room for just so many threads. */
static pthread_rwlock_t threads_lock = PTHREAD_RWLOCK_INITIALIZER;

static int64_t usual_threads(void) {
    const char *names[] = {"FERRULE_NUM_THREADS", "OMP_NUM_THREADS"};
    for (int n = 0; n < 2; n++) {
        const char *setting = getenv(names[n]);
        if (setting && atol(setting) > 0) return atol(setting);
    }
#ifdef CPU_COUNT
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

static void reset_pool(int64_t threads) {
    memset(OWN(ferrule_pool), 0, POOL_BYTES);
    OWN(ferrule_pool)[0] = threads < 1 ? 1 : threads < MOST_THREADS ? threads : MOST_THREADS;
}

/* A child has no workers, and none of the callers that may have held the lock. */
static void after_fork(void) {
    threads_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
    reset_pool(OWN(ferrule_pool)[0]);
}

static int is_supported;

static void start(void) {
    is_supported = SUPPORTED;
    reset_pool(usual_threads());
    pthread_atfork(NULL, NULL, after_fork);
}

static pthread_once_t started = PTHREAD_ONCE_INIT;

int PUBLIC(set_threads)(int count) {
    pthread_once(&started, start);
    if (count < 1 || count > MOST_THREADS) return BAD_THREADS;
    if (!is_supported) return BAD_PROCESSOR;
    pthread_rwlock_wrlock(&threads_lock);
    OWN(ferrule_stop)();
    reset_pool(count);
    pthread_rwlock_unlock(&threads_lock);
    return DONE;
}

/* There are no signal handlers to run, so a loop only learns that another thread has failed. */
HIDDEN int64_t OWN(ferrule_poll)(int64_t *header, void *pace UNUSED) {
    return __atomic_load_n(header + STATUS_WORD, __ATOMIC_RELAXED) ? -1 : 1 << 24;
}

/* --- Calls. An arena is kept for the next one, with its size on the line before it. */

static int64_t *idle;

static int has_bad_array(const struct call *call) {
    for (int n = 0; n < call->num_arrays; n++) {
        uintptr_t start = (uintptr_t)call->arrays[n], end = start + call->bytes[n];
        if (!start && call->bytes[n]) return 1;
        for (int other = 0; other < n && n >= call->num_inputs && start < end; other++) {
            uintptr_t first = (uintptr_t)call->arrays[other], last = first + call->bytes[other];
            if (first < last && first < end && start < last) return 1;
        }
    }
    return 0;
}

static int run_in_arena(const struct call *call) {
    int status = DONE;
    int64_t for_threads = times(call->thread_bytes, OWN(ferrule_pool)[0], &status);
    int64_t needed = plus(plus(call->shared_bytes, LINE, &status), for_threads, &status);
    if (status) return status;
    int64_t *block = __atomic_exchange_n(&idle, NULL, __ATOMIC_ACQ_REL);
    if (!block || block[0] < needed) {
        free(block);
        if (posix_memalign((void **)&block, LINE, needed)) return NO_MEMORY;
        block[0] = needed;
    }
    call->addresses[call->count - 1] = memset((char *)block + LINE, 0, LINE);
    status = call->routine(call->addresses);
    free(__atomic_exchange_n(&idle, block, __ATOMIC_ACQ_REL));
    return status ? call->first_status + status : DONE;
}

static UNUSED int run(const struct call *call) {
    pthread_once(&started, start);
    if (!is_supported) return BAD_PROCESSOR;
    if (has_bad_array(call)) return BAD_ARRAY;
    pthread_rwlock_rdlock(&threads_lock);
    int status = run_in_arena(call);
    pthread_rwlock_unlock(&threads_lock);
    return status;
}

/* If another thread is still inside a call as the process exits, all is left as it is. */
__attribute__((destructor)) static void finish(void) {
    if (!is_supported || pthread_rwlock_trywrlock(&threads_lock)) return;
    OWN(ferrule_stop)();
    reset_pool(1);
    free(__atomic_exchange_n(&idle, NULL, __ATOMIC_ACQ_REL));
    pthread_rwlock_unlock(&threads_lock);
}
