"""The POSIX calls that generated code makes, in LLVM IR over Windows's own.

With these, that code is the same on every system. A mutex is a slim lock, the attributes of a
thread are the size of its stack, and every clock is the performance counter.
"""

import re

TEXT = """
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @GetCurrentThreadId()
declare i32 @SwitchToThread()
declare i32 @WaitForSingleObject(ptr, i32)
declare i32 @CloseHandle(ptr)
declare void @AcquireSRWLockExclusive(ptr)
declare i8 @TryAcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeConditionVariable(ptr)
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)

define i32 @pthread_attr_init(ptr %attributes) #0 {
  store i64 0, ptr %attributes
  ret i32 0
}
define i32 @pthread_attr_setstacksize(ptr %attributes, i64 %size) #0 {
  store i64 %size, ptr %attributes
  ret i32 0
}
define i32 @pthread_attr_destroy(ptr %attributes) #0 {
  ret i32 0
}
define i32 @pthread_create(ptr %thread, ptr %attributes, ptr %start, ptr %argument) #0 {
  %size = load i64, ptr %attributes
  ; With STACK_SIZE_PARAM_IS_A_RESERVATION, the stack takes memory only as it is used.
  %handle = call ptr @CreateThread(ptr null, i64 %size, ptr %start, ptr %argument,
                                   i32 65536, ptr null)
  store ptr %handle, ptr %thread
  %failed = icmp eq ptr %handle, null
  %status = zext i1 %failed to i32
  ret i32 %status
}
define i32 @pthread_join(ptr %handle, ptr %result) #0 {
  call i32 @WaitForSingleObject(ptr %handle, i32 -1)
  call i32 @CloseHandle(ptr %handle)
  ret i32 0
}
define i64 @pthread_self() #0 {
  %number = call i32 @GetCurrentThreadId()
  %wide = zext i32 %number to i64
  ret i64 %wide
}
define i32 @sched_yield() #0 {
  call i32 @SwitchToThread()
  ret i32 0
}

define i32 @pthread_mutex_init(ptr %mutex, ptr %attributes) #0 {
  store ptr null, ptr %mutex
  ret i32 0
}
define i32 @pthread_mutex_lock(ptr %mutex) #0 {
  call void @AcquireSRWLockExclusive(ptr %mutex)
  ret i32 0
}
define i32 @pthread_mutex_trylock(ptr %mutex) #0 {
  %taken = call i8 @TryAcquireSRWLockExclusive(ptr %mutex)
  %failed = icmp eq i8 %taken, 0
  %status = zext i1 %failed to i32
  ret i32 %status
}
define i32 @pthread_mutex_unlock(ptr %mutex) #0 {
  call void @ReleaseSRWLockExclusive(ptr %mutex)
  ret i32 0
}
define i32 @pthread_cond_init(ptr %condition, ptr %attributes) #0 {
  store ptr null, ptr %condition
  ret i32 0
}
define i32 @pthread_cond_wait(ptr %condition, ptr %mutex) #0 {
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %mutex, i32 -1, i32 0)
  ret i32 0
}
define i32 @pthread_cond_signal(ptr %condition) #0 {
  call void @WakeConditionVariable(ptr %condition)
  ret i32 0
}

define i32 @clock_gettime(i32 %clock, ptr %time) #0 {
  %fraction = getelementptr i64, ptr %time, i64 1
  call i32 @QueryPerformanceCounter(ptr %time)
  call i32 @QueryPerformanceFrequency(ptr %fraction)
  %ticks = load i64, ptr %time
  %rate = load i64, ptr %fraction
  %seconds = udiv i64 %ticks, %rate
  %rest = urem i64 %ticks, %rate
  %scaled = mul i64 %rest, 1000000000
  %nanoseconds = udiv i64 %scaled, %rate
  store i64 %seconds, ptr %time
  store i64 %nanoseconds, ptr %fraction
  ret i32 0
}

attributes #0 = { nounwind }
"""

NAMES: list[str] = re.findall(r"define \w+ @(\w+)", TEXT)
