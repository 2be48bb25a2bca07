// flags: -static
// Leaves its frames in every way that there is. With an argument, it steps itself, and prints
// each instruction's address with what backtrace() sees there.
#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unwind.h>

#define FRAME extern "C" __attribute__((noipa))
#define NO_TAIL_CALL asm volatile("")

extern "C" void __longjmp(void);
static volatile int sink;
static jmp_buf place;

FRAME void leaf(int turns) { while (turns--) sink++; }
FRAME void tail(int turns) { sink++; leaf(turns); }
static void (*volatile indirect)(int) = tail;

FRAME void tree(int depth) {
    if (depth) { tree(depth - 1); tree(depth - 1); } else indirect(sink % 5);
    NO_TAIL_CALL;
}

FRAME void leave(int depth, bool throws) {
    tree(1);
    if (depth) leave(depth - 1, throws);
    else if (throws) throw 1;
    else _longjmp(place, 1);
    NO_TAIL_CALL;
}

FRAME void come_back(int depth, bool throws) {
    try { if (!_setjmp(place)) leave(depth, throws); } catch (int) {}
    tree(2);
    NO_TAIL_CALL;
}

// Two coroutines, whose every change has the same call and the same return.
extern "C" void change(void **from, void *to), start(void);
asm(".globl change, start\n"
    "change: .cfi_startproc; mov %rsp, (%rdi); mov %rsi, %rsp; ret; .cfi_endproc\n"
    ".cfi_startproc; .cfi_undefined rip; nop\n"
    "start: call coroutine; .cfi_endproc");
static void *suspended[2];
FRAME void yield(int self) {
    asm volatile("" ::: "rbx", "rbp", "r12", "r13", "r14", "r15");
    change(suspended + self, suspended[!self]);
    NO_TAIL_CALL;
}
FRAME void coroutine(void) { for (;;) { tree(7); yield(1); } }

FRAME void begin(void) { sink = 0; }
FRAME void end(void) { sink = 0; }

FRAME void work(void) {
    begin();
    for (int turn = 0; turn < 12; turn++) {
        tree(7);
        come_back(turn % 4, turn % 6 == 5);
        if (turn % 2) { tree(7); yield(0); }
    }
    end();
    NO_TAIL_CALL;
}

static void on_step(int, siginfo_t *info, void *) {
    void *frames[64] = {0, 0, info->si_addr};
    // backtrace() itself can crash while these load their destination's registers.
    void *function = _Unwind_FindEnclosingFunction((char *)info->si_addr + 1);
    if (function != __longjmp && function != _Unwind_RaiseException) backtrace(frames, 64);
    // That one also overwrites its own return address, and then makes more calls.
    if (_Unwind_FindEnclosingFunction(frames[3]) == _Unwind_RaiseException) memset(frames + 3, 0, 256);
    fwrite(frames + 2, sizeof *frames, 32, stdout);
}

int main(int count, char **) {
    alignas(16) static void *stack[1 << 14];
    void *frames[1];
    suspended[1] = stack + (1 << 14) - 3;
    *(void **)suspended[1] = (void *)start;
    backtrace(frames, 1);
    come_back(0, true);
    struct sigaction action = {};
    action.sa_sigaction = on_step;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGTRAP, &action, 0);
    if (count > 1) asm volatile("pushf; orl $0x100, (%rsp); popf");
    work();
    asm volatile("pushf; andl $~0x100, (%rsp); popf");
}
