/* What stands in for Python in an exported library: checks of a call, its arena, the threads, and
 * the words for a failure.
 *
 * The text before this defines PUBLIC(name) and OWN(name), which add the library's prefixes;
 * SUPPORTED, which asks the processor; MOST_THREADS and POOL_BYTES; and STATUSES and
 * LONGEST_MESSAGE, from `statuses.py`.
 */
#include <fenv.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define HIDDEN
#else
#include <pthread.h>
#include <sys/mman.h>
#define HIDDEN __attribute__((visibility("hidden")))
#define unlock_reader pthread_rwlock_unlock
#define unlock_writer pthread_rwlock_unlock
#define free_block free
#endif
#define UNUSED __attribute__((unused))

enum { DONE, BAD_SIZE, BAD_ARRAY, NO_MEMORY, BAD_PROCESSOR, BAD_THREADS };
enum { RAISED = 1 }; /* a routine's own status */
enum { LINE = 64, PAGE = 4096, LEAST_FOR_HUGE_PAGES = 4 << 20 };
/* Words of an arena's header. The last two are the arena of `primitives/stacks.py`. */
enum { LOWEST, HIGHEST, STATUS_WORD = 3, LATEST_BLOCK = 6, RELEASE };

struct call {
    int (*routine)(const void **addresses);
    const void **addresses; /* the last is to be the arena's */
    int count;
    const void **arrays; /* the caller's inputs and results, of so many bytes */
    const int64_t *bytes;
    int num_inputs, num_arrays;
    int first_statement; /* added to the routine's status */
    int64_t shared_bytes, thread_bytes;
    int is_threaded; /* it uses the pool */
    int is_serial;   /* it has a kernel that may keep state */
};

/* --- Sizes */

static int64_t plus(int64_t a, int64_t b, int *status) {
    if (__builtin_add_overflow(a, b, &a) && !*status) *status = BAD_SIZE;
    return a;
}

static int64_t times(int64_t a, int64_t b, int *status) {
    if (__builtin_mul_overflow(a, b, &a) && !*status) *status = BAD_SIZE;
    return a;
}

static UNUSED int64_t quotient(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static UNUSED int64_t positive(int64_t a) { return a > 0 ? a : 0; }

static UNUSED int64_t condition(int64_t slack, int failure, int *status) {
    if (slack < 0 && *status <= BAD_SIZE) *status = failure;
    return 0;
}

/* --- Failures */

static const struct {
    const char *text;
    int statement, is_for_any;
    int64_t offender;
    int64_t codes; /* if not 0, the offender counts examples too, in units of this */
} statuses[] = {STATUSES};

struct failure {
    int status;
    int64_t numbers[2]; /* the offender and the example */
    char text[LONGEST_MESSAGE + 1];
};

#ifdef _WIN32 /* where MinGW's _Thread_local needs a DLL of its own */
static DWORD failure_key = FLS_OUT_OF_INDEXES;

static struct failure *own_failure(void) {
    static struct failure for_want_of_memory;
    struct failure *own = FlsGetValue(failure_key);
    if (own || ((own = calloc(1, sizeof *own)) && FlsSetValue(failure_key, own))) return own;
    free(own);
    return &for_want_of_memory;
}
#define latest (*own_failure())
#else
static _Thread_local struct failure latest;
#endif

static uint64_t magnitude(int64_t a) { return a < 0 ? -(uint64_t)a : (uint64_t)a; }

/* The last status of a statement is for any offender. */
static int failure_of(int statement, const int64_t *header) {
    int64_t found = header[magnitude(header[LOWEST]) > magnitude(header[HIGHEST]) ? LOWEST : HIGHEST];
    int status = 0;
    while (statuses[status].statement != statement) status++;
    int64_t codes = statuses[status].codes, offender = codes ? found % codes : found;
    while (!statuses[status].is_for_any && statuses[status].offender != offender) status++;
    latest.numbers[0] = offender;
    latest.numbers[1] = codes ? found / codes : 0;
    return latest.status = status;
}

const char *PUBLIC(error)(int status) {
    if (status < 0 || status >= (int)(sizeof statuses / sizeof *statuses))
        return "This library gives no such status.";
    char *text = (char *)statuses[status].text, *end = latest.text;
    if (!strpbrk(text, "\1\2")) return text;
    while (*text) {
        int hole = *text == '\1' ? 0 : *text == '\2' ? 1 : -1;
        if (hole < 0) {
            *end++ = *text++;
            continue;
        }
        uint64_t number = (uint64_t)latest.numbers[hole] + strtoll(text + 1, &text, 10);
        end += status == latest.status ? sprintf(end, "%lld", (long long)number) : sprintf(end, "?");
    }
    *end = 0;
    return latest.text;
}

/* --- Threads. The pool's first word is their number. */

extern int64_t OWN(ferrule_pool)[] HIDDEN;
void OWN(ferrule_stop)(void) HIDDEN;

/* Calls that use the pool read-lock it, since their arenas have room for just so many threads. */
static pthread_rwlock_t threads_lock = PTHREAD_RWLOCK_INITIALIZER;
/* They pass through this on the way, so that they cannot keep a writer waiting for ever. */
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t kernels_lock = PTHREAD_MUTEX_INITIALIZER;

static void reset_pool(int64_t threads) {
    memset(OWN(ferrule_pool), 0, POOL_BYTES);
    OWN(ferrule_pool)[0] = threads < 1 ? 1 : threads < MOST_THREADS ? threads : MOST_THREADS;
}

#ifndef _WIN32
/* A child has no workers, and none of the callers that may have held a lock. */
static void after_fork(void) {
    threads_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
    gate = kernels_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    reset_pool(OWN(ferrule_pool)[0]);
}
#endif

/* Each calling thread keeps an arena until it ends, with its size on the line before it. */
static pthread_key_t arena_key;
static int is_supported, has_key;

static void start(void) {
    is_supported = SUPPORTED;
    has_key = pthread_key_create(&arena_key, free_block) == 0;
    reset_pool(usual_threads());
#ifdef _WIN32
    failure_key = FlsAlloc(free);
#else
    pthread_atfork(NULL, NULL, after_fork);
#endif
}

static pthread_once_t started = PTHREAD_ONCE_INIT;

int PUBLIC(set_threads)(int count) {
    pthread_once(&started, start);
    if (count < 1 || count > MOST_THREADS) return BAD_THREADS;
    if (!is_supported) return BAD_PROCESSOR;
    pthread_mutex_lock(&gate);
    pthread_rwlock_wrlock(&threads_lock);
    OWN(ferrule_stop)();
    reset_pool(count);
    unlock_writer(&threads_lock);
    pthread_mutex_unlock(&gate);
    return DONE;
}

/* --- What compiled code would ask of Python */

/* There are no signal handlers to run, so a loop only learns that another thread has failed. */
HIDDEN int64_t OWN(ferrule_poll)(int64_t *header, void *pace UNUSED) {
    return __atomic_load_n(header + STATUS_WORD, __ATOMIC_RELAXED) ? -1 : 1 << 24;
}

/* Each such call either raises, and its answer is a status, or wants an arena for a loop's stacks.
 * One of those serves the whole run. */
HIDDEN void OWN(ferrule_call_python)(int64_t *header, const int64_t *answers, const int64_t *record,
                                     int64_t bytes UNUSED) {
    if ((header[LOWEST] = answers[record[0]])) header[STATUS_WORD] = RAISED;
    else *(int64_t **)record[1] = header + LATEST_BLOCK;
}

/* --- Floating point. A caller may trap on NaN or flush subnormals, as Fortran's often do, but the
 * code computes lanes that it then drops, and has to give NumPy's numbers. */

#ifdef __x86_64__
typedef unsigned environment;
enum { USUAL_CONTROL = 0x1f80, RAISED_FLAGS = 0x3f };

static void enter_usual(environment *saved) {
    *saved = __builtin_ia32_stmxcsr();
    if ((*saved & ~RAISED_FLAGS) != USUAL_CONTROL) __builtin_ia32_ldmxcsr(USUAL_CONTROL);
}

static void restore(const environment *saved) {
    if (__builtin_ia32_stmxcsr() != *saved) __builtin_ia32_ldmxcsr(*saved);
}
#else
typedef fenv_t environment;

static void enter_usual(environment *saved) {
    fegetenv(saved);
    fesetenv(FE_DFL_ENV);
}

static void restore(const environment *saved) { fesetenv(saved); }
#endif

/* --- Calls */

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

static int64_t *new_block(int64_t bytes) {
    void *block;
    int is_large = bytes >= LEAST_FOR_HUGE_PAGES;
    if (posix_memalign(&block, is_large ? PAGE : LINE, bytes)) return NULL;
#ifdef MADV_HUGEPAGE
    if (is_large) madvise(block, bytes, MADV_HUGEPAGE); /* as NumPy does */
#endif
    *(int64_t *)block = bytes;
    return block;
}

static int run_in_arena(const struct call *call) {
    int status = DONE;
    int64_t threads = call->is_threaded ? OWN(ferrule_pool)[0] : 0;
    int64_t for_threads = times(call->thread_bytes, threads, &status);
    int64_t needed = plus(plus(call->shared_bytes, LINE, &status), for_threads, &status);
    if (status) return status;
    int is_kept = has_key;
    int64_t *block = is_kept ? pthread_getspecific(arena_key) : NULL;
    if (!block || block[0] < needed) {
        free_block(block);
        block = new_block(needed);
        is_kept = is_kept && pthread_setspecific(arena_key, block) == 0;
        if (!block) return NO_MEMORY;
    }
    int64_t *header = memset((char *)block + LINE, 0, LINE);
    call->addresses[call->count - 1] = header;
    environment saved;
    enter_usual(&saved);
    status = call->routine(call->addresses);
    restore(&saved);
    if (header[LATEST_BLOCK]) ((void (*)(int64_t))header[RELEASE])(header[LATEST_BLOCK]);
    if (status == RAISED) status = header[LOWEST];
    else if (status) status = failure_of(call->first_statement + status, header);
    if (!is_kept) free_block(block);
    return status;
}

static int run(const struct call *call) {
    pthread_once(&started, start);
    if (!is_supported) return BAD_PROCESSOR;
    if (has_bad_array(call)) return BAD_ARRAY;
    if (call->is_serial) pthread_mutex_lock(&kernels_lock);
    if (call->is_threaded) {
        pthread_mutex_lock(&gate);
        pthread_rwlock_rdlock(&threads_lock);
        pthread_mutex_unlock(&gate);
    }
    int status = run_in_arena(call);
    if (call->is_threaded) unlock_reader(&threads_lock);
    if (call->is_serial) pthread_mutex_unlock(&kernels_lock);
    return status;
}

#ifndef _WIN32
/* If another thread is still using the pool as the process exits, that is left as it is. */
__attribute__((destructor)) static void finish(void) {
    if (has_key) {
        has_key = 0;
        free(pthread_getspecific(arena_key));
        pthread_key_delete(arena_key);
    }
    if (!is_supported || pthread_rwlock_trywrlock(&threads_lock)) return;
    OWN(ferrule_stop)();
    reset_pool(1);
    unlock_writer(&threads_lock);
}
#endif
