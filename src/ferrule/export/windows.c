/* What `cores.c` and `runtime.c` ask of POSIX, over Windows's own calls, so that a DLL needs none of
 * MinGW's. The generated code has `system/windows_posix.py` for the same purpose. */
#ifdef _WIN32
#undef _WIN32_WINNT
#define _WIN32_WINNT 0x0601 /* Windows 7 */
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <math.h>
#include <windows.h>

#define pthread_rwlock_t SRWLOCK
#define PTHREAD_RWLOCK_INITIALIZER SRWLOCK_INIT
#define pthread_mutex_t SRWLOCK
#define PTHREAD_MUTEX_INITIALIZER SRWLOCK_INIT
#define pthread_mutex_lock AcquireSRWLockExclusive
#define pthread_mutex_unlock ReleaseSRWLockExclusive
#define pthread_rwlock_wrlock AcquireSRWLockExclusive
#define pthread_rwlock_rdlock AcquireSRWLockShared
#define unlock_writer ReleaseSRWLockExclusive
#define unlock_reader ReleaseSRWLockShared

#define pthread_key_t DWORD
#define pthread_key_create(key, release) ((*(key) = FlsAlloc(release)) == FLS_OUT_OF_INDEXES)
#define pthread_getspecific FlsGetValue
#define pthread_setspecific(key, value) (!FlsSetValue(key, value))
#define posix_memalign(block, alignment, bytes) (!(*(block) = _aligned_malloc(bytes, alignment)))
#define free_block _aligned_free

/* Workers cannot be waited for while a DLL is being unloaded, so once it is used it stays. */
static BOOL CALLBACK pin_and_call(INIT_ONCE *once, void *function, void **context) {
    HMODULE own;
    DWORD how = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    GetModuleHandleExW(how, (LPCWSTR)once, &own);
    ((void (*)(void))function)();
    return TRUE;
}

#define pthread_once_t INIT_ONCE
#define PTHREAD_ONCE_INIT INIT_ONCE_STATIC_INIT
#define pthread_once(once, function) InitOnceExecuteOnce(once, pin_and_call, (void *)function, NULL)

/* Compiled code leaves huge angles to C. MinGW's functions lose every digit there; `jit`'s do not. */
#define AS_IN_JIT(type, name)                                                       \
    type OWN(name)(type x) {                                                        \
        static void *kept;                                                          \
        void *found = __atomic_load_n(&kept, __ATOMIC_ACQUIRE);                     \
        if (!found) found = (void *)GetProcAddress(LoadLibraryW(L"ucrtbase.dll"), #name); \
        __atomic_store_n(&kept, found, __ATOMIC_RELEASE);                           \
        return found ? ((type (*)(type))found)(x) : NAN;                            \
    }
AS_IN_JIT(double, sin)
AS_IN_JIT(double, cos)
AS_IN_JIT(double, tan)
AS_IN_JIT(float, sinf)
AS_IN_JIT(float, cosf)
AS_IN_JIT(float, tanf)
#endif
