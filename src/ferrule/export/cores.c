/* How many threads an exported library uses unless it is told: `system/cores.py`, in C. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifndef _WIN32
#include <sched.h>
#include <unistd.h>
#endif

#ifndef ROOT
#define ROOT ""
#endif

static long least(long a, long b) { return a < b ? a : b; }

/* Of a list, the first; or -1. */
static long number_in(const char *variable) {
    char *text = getenv(variable), digits[10], next = ',';
    return text && sscanf(text, " %9[0-9] %c", digits, &next) > 0 && next == ',' ? atol(digits) : -1;
}

/* The variable that counts the MPI ranks on this machine, or null. */
static const char *count_ranks(long *ranks) {
    static const char *const names[] = {"MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE",
                                        "MV2_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE",
                                        "SLURM_STEP_TASKS_PER_NODE", NULL};
    for (const char *const *name = names; *name; name++) {
        /* Slurm lists every machine, as in "4(x2),3". If ours is not known, the fullest is taken. */
        long node = name[1] ? -1 : number_in("SLURM_NODEID"), count, machines;
        *ranks = 0;
        for (const char *text = getenv(*name); text; text = strchr(text, ',')) {
            text += *text == ',';
            machines = 1;
            if (sscanf(text, "%ld(x%ld", &count, &machines) < 1) continue;
            if (0 <= node && node < machines) {
                *ranks = count;
                break;
            }
            node -= machines;
            *ranks = count > *ranks ? count : *ranks;
        }
        if (*ranks > 0) return *name;
    }
    *ranks = 1;
    return NULL;
}

#ifdef __linux__
static FILE *opened(const char *folder, const char *name) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "re");
}

static void read_numbers(const char *folder, const char *name, long *first, long *second) {
    FILE *file = opened(folder, name);
    if (file && fscanf(file, "%ld %ld", first, second) < 1) *first = 0;
    if (file) fclose(file);
}

/* The cores' time that this process's groups, and those above them, may use; rounded up. */
static long cpu_quota(void) {
    long quota = LONG_MAX;
    char line[PATH_MAX - 256], folder[PATH_MAX];
    FILE *groups = opened(ROOT "/proc/self", "cgroup");
    while (groups && fgets(line, sizeof line, groups)) {
        char *path = line;
        strsep(&path, ":");
        char *controllers = strsep(&path, ":"), *controller = NULL;
        if (!path) continue;
        int is_unified = !*controllers;
        while ((controller = strsep(&controllers, ",")) && strcmp(controller, "cpu")) {}
        if (!is_unified && !controller) continue;
        path[strcspn(path, "\n")] = 0;
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = 0;
            snprintf(folder, sizeof folder, ROOT "/sys/fs/cgroup%s%s", is_unified ? "" : "/cpu", path);
            long time = 0, period = 0, unused;
            read_numbers(folder, is_unified ? "cpu.max" : "cpu.cfs_quota_us", &time, &period);
            if (!is_unified) read_numbers(folder, "cpu.cfs_period_us", &period, &unused);
            if (time > 0 && period > 0) quota = least(quota, (time - 1) / period + 1);
        }
    }
    if (groups) fclose(groups);
    return quota;
}

/* The number after `name` and `mark` in one of a process's records; -1 if there is no such entry. */
static long entry_of(long process, const char *record, int separator, const char *name, char mark) {
    char folder[PATH_MAX], *entry = NULL;
    size_t room = 0, length = strlen(name);
    long found = -1;
    snprintf(folder, sizeof folder, ROOT "/proc/%ld", process);
    FILE *file = opened(folder, record);
    while (file && found < 0 && getdelim(&entry, &room, separator, file) > 0)
        if (!strncmp(entry, name, length) && entry[length] == mark) found = atol(entry + length + 1);
    if (file) fclose(file);
    free(entry);
    return found;
}

/* This process's cores; and with a `variable`, those of the nearest ancestor that lacks it too. */
static long count_cores(const char *variable) {
    cpu_set_t own, launchers;
    if (sched_getaffinity(0, sizeof own, &own)) return sysconf(_SC_NPROCESSORS_ONLN);
    if (!variable) return CPU_COUNT(&own);
    long process = getppid(), parent;
    while (entry_of(process, "environ", 0, variable, '=') >= 0 &&
           (parent = entry_of(process, "status", '\n', "PPid", ':')) > 0)
        process = parent;
    if (sched_getaffinity(process, sizeof launchers, &launchers)) return sysconf(_SC_NPROCESSORS_ONLN);
    CPU_OR(&own, &own, &launchers);
    return CPU_COUNT(&own);
}
#else
static long cpu_quota(void) { return LONG_MAX; }

static long count_cores(const char *variable) {
#ifdef _WIN32
    DWORD_PTR own = 0, whole; /* it stays 0 with threads in several groups of processors */
    GetProcessAffinityMask(GetCurrentProcess(), &own, &whole);
    if (own && !variable) return __builtin_popcountll(own);
    return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
#else
    return sysconf(_SC_NPROCESSORS_ONLN);
#endif
}
#endif

static long usual_threads(void) {
    long asked = number_in("FERRULE_NUM_THREADS");
    if (asked > 0) return asked;
    long own = count_cores(NULL), quota = cpu_quota(), shared = own, ranks;
    if ((asked = number_in("OMP_NUM_THREADS")) > 0) return least(asked, least(own, quota));
    /* This rank may be bound to its share already, so it is all the ranks' cores that are divided. */
    const char *variable = count_ranks(&ranks);
    if (ranks > 1) {
        shared = strncmp(variable, "SLURM", 5) ? -1 : number_in("SLURM_CPUS_ON_NODE");
        if (shared < 1) shared = count_cores(variable);
    }
    long share = least(own, least(shared, quota) / ranks);
    return share > 1 ? share : 1;
}

