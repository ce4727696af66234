/* What a process may do to two exported libraries. The first argument chooses. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "first.h"
#include "second.h"

#define CHECK(holds) ((holds) ? 0 : (fprintf(stderr, "line %d\n", __LINE__), exit(1), 0))

enum { N = 200000 };
static double x[N];

static void sums_are_right(void) {
    double one, other;
    CHECK(!first_total(x, &one, N) && !second_total(x, &other, N));
    CHECK(fabs(one - N * exp(1)) < 1e-6 && fabs(other - N * sin(1)) < 1e-6);
}

static int threads(void) {
    int count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

/* Each thread's message has its own numbers. */
static void *caller(void *number) {
    int64_t index = 1000 + (intptr_t)number;
    char expected[40];
    double picked;
    sprintf(expected, "index %d is", (int)index);
    for (int n = 0; n < 10; n++) {
        int status = first_pick(x, &index, &picked);
        sums_are_right();
        CHECK(!first_set_threads(1 + (n + index) % 3));
        CHECK(strstr(first_error(status), expected));
    }
    return NULL;
}

int main(int count, char **words) {
    pthread_t others[3];
    double y, tiny = 1e-310, negative = -1;
    int status;
    for (int i = 0; i < N; i++) x[i] = 1;
    if (!strcmp(words[1], "threads")) {
        for (intptr_t n = 0; n < 3; n++) pthread_create(others + n, NULL, caller, (void *)n);
        for (int n = 0; n < 3; n++) pthread_join(others[n], NULL);
    } else if (!strcmp(words[1], "fork")) {
        CHECK(!first_set_threads(3));
        sums_are_right();
        pthread_create(others, NULL, caller, NULL);
        for (int n = 0; n < 5; n++) {
            if (!fork()) return sums_are_right(), 0;
            CHECK(wait(&status) > 0 && status == 0);
        }
        pthread_join(others[0], NULL);
    } else if (!strcmp(words[1], "memory")) {
        CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){1 << 30, 1 << 30}));
        CHECK(strstr(first_error(first_table(x, &y, N)), "no memory"));
        CHECK(!first_table(x, &y, 3) && y == 9);
    } else if (!strcmp(words[1], "traps")) {
        feenableexcept(FE_INVALID | FE_DIVBYZERO);
        fesetround(FE_UPWARD);
        CHECK(!first_root(&negative, &y) && y == 0 && !fetestexcept(FE_ALL_EXCEPT));
        CHECK(!first_root(&tiny, &y) && y == atof(words[2]));
        CHECK(fegetexcept() == (FE_INVALID | FE_DIVBYZERO) && tiny + 1 > 1);
    } else if (!strcmp(words[1], "unloading")) {
        for (int n = 0; n < 3; n++) {
            void *library = dlopen("./libfirst.so", RTLD_NOW);
            __typeof__(first_total) *total = dlsym(library, "first_total");
            CHECK(!((int (*)(int))dlsym(library, "first_set_threads"))(3));
            CHECK(!total(x, &y, N) && threads() == 3 && !dlclose(library));
            for (int tries = 0; threads() > 1; tries++) CHECK(tries < 5000 && !usleep(1000));
        }
        if (!fork()) return 0;
        CHECK(wait(&status) > 0 && status == 0);
    } else {
        CHECK(!first_total(x, &y, N));
        printf("%d", threads());
    }
    return 0;
}
