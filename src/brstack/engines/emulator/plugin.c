/* A QEMU plug-in that passes the executed blocks to brstack through shared memory.
 *
 * The reader finds the branches. log.py describes the memory from the reader's side.
 * Distributions ship no header for the plug-in interface, so the part in use is declared here.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define WEAK __attribute__((weak))
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)
#define ADD(word, value) __atomic_fetch_add(&(word), value, __ATOMIC_ACQ_REL)

typedef uint64_t u64;

/* QEMU's interface, versions 1 to 7.
 *
 * Version 7 gives every callback a last argument of user data, and no longer the plug-in's id.
 * Earlier versions ignore that data when it is registered. */

struct qemu_info { const char *target; int oldest, version; bool is_system; };
typedef void executed_fn(unsigned cpu, void *data);
enum { NO_REGISTERS, READS_REGISTERS };
void qemu_plugin_register_vcpu_tb_trans_cb(u64 id, void *callback, void *data);
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, executed_fn *, int flags, void *data);
void qemu_plugin_register_vcpu_insn_exec_cb(void *insn, executed_fn *, int flags, void *data);
void qemu_plugin_register_vcpu_syscall_cb(u64 id, void *callback, void *data);
void qemu_plugin_register_vcpu_syscall_ret_cb(u64 id, void *callback, void *data);
void qemu_plugin_reset(u64 id, void (*callback)(void), void *data);
size_t qemu_plugin_tb_n_insns(void *tb);
void *qemu_plugin_tb_get_insn(void *tb, size_t index);
u64 qemu_plugin_insn_vaddr(void *insn);
char *qemu_plugin_insn_haddr(void *insn);
size_t qemu_plugin_insn_size(void *insn);
/* Before version 3 this takes only the instruction, and returns its bytes. */
void *qemu_plugin_insn_data(void *insn, void *copy, size_t size);

/* Registers came with version 2, and are passed in GLib's arrays. */
struct array { char *data; unsigned length; };
struct register_description { void *handle; const char *name; };
WEAK struct array *qemu_plugin_get_registers(void);
WEAK void qemu_plugin_read_register(void *handle, struct array *value);
WEAK struct array *g_byte_array_new(void);
WEAK unsigned g_array_get_element_size(struct array *);

EXPORTED int qemu_plugin_version;
#define FOR_VERSION(callback) (version < 7 ? (void *)callback##_with_id : (void *)callback)

static char **qemu_words;
static int plugin_word;

/* QEMU looks at the version before it calls us or tells its own, so qemu.py finds one by trial. */
__attribute__((constructor)) static void choose_version(int count, char **words)
{
    qemu_words = words;
    while (plugin_word < count - 1 && strcmp(words[plugin_word], "-plugin"))
        plugin_word++;
    char *setting = plugin_word < count - 1 ? strstr(words[plugin_word + 1], ",version=") : NULL;
    qemu_plugin_version = setting ? atoi(strchr(setting, '=') + 1) : 0;
}

/* The shared memory. */

enum { RINGS = 2048, RING_WORDS = 1 << 20, CELL = 64, HANDLERS = 1024, CALLS = 512 };
enum { FREE, CLAIMED, LIVE, ENDED };
enum { CALL, RETURN, QEMU_LOG, GUEST_RECORDS, NEXT_PROGRAM, SIGNAL, WAIT };
enum { IGNORED, REPORTED, UNMAPS, MAPS, SETS_HANDLER, EXECS };

struct ring {
    u64 state, serial, pid, tid, parent_pid, parent_tid;
    _Alignas(128) u64 head;
    u64 limit;
    /* In a trace: how far into its latest block the thread has begun an instruction. */
    u64 progress;
    /* In a trace: the host's latest fault in this thread, and the head at that moment. */
    struct { u64 head, signal, code, address; } fault;
    /* In a trace: when the system call in progress began, and a place in the latest WAIT. */
    u64 call_began, waited_head;
    _Alignas(128) u64 tail;
};

/* A translated block, in the heap. The reader fills in the last four words, when it gets there.
 * `area` is the cell of its area, or in system mode QEMU's pointer to its code. */
struct block {
    u64 start, last, size, area, fall_through, target, spare[2];
    char code[];
};

/* A line of /proc/self/maps, in the heap. Its addresses lie `shift` above the guest's. */
struct area {
    u64 start, end, shift;
    char line[];
};

static struct {
    u64 recorder, armed, overflowed, rings_claimed, rings_used, cells_used, is_trace;
    /* Where in the guest's memory its perf ring lies. */
    u64 guest_head, guest_page_size, guest_ring_size, guest_pages[4];
    u64 roles[CALLS];
    _Alignas(65536) struct ring rings[RINGS];
    _Alignas(65536) uint32_t words[RINGS][RING_WORDS];
    char heap[1 << 26][CELL];
} *shared;

static u64 plugin_id;
static int version;
static const char *target_name;
static bool is_system, is_big_endian;
static pthread_key_t ring_owner;
/* Always full, so that a thread's first block takes the slow path. */
static struct ring no_ring;
static __thread __attribute__((tls_model("initial-exec"))) struct {
    struct ring *ring;
    uint32_t *words;
    u64 parent_pid, parent_tid;
    bool is_left_out;
} self = { &no_ring };

static bool claim_ring(void)
{
    for (u64 index = 0; index < RINGS && !self.is_left_out; index++) {
        struct ring *ring = &shared->rings[index];
        if (!__sync_bool_compare_and_swap(&ring->state, FREE, CLAIMED))
            continue;
        ring->progress = ring->fault.signal = ring->call_began = 0;
        ring->pid = getpid();
        ring->tid = syscall(SYS_gettid);
        ring->parent_pid = self.parent_pid ?: ring->pid;
        ring->parent_tid = self.parent_tid ?: ring->pid;
        ring->serial = ADD(shared->rings_claimed, 1);
        while (LOAD(shared->rings_used) <= index)
            __sync_bool_compare_and_swap(&shared->rings_used, index, index + 1);
        STORE(ring->state, LIVE);
        self.ring = ring;
        self.words = shared->words[index];
        pthread_setspecific(ring_owner, ring);
        return true;
    }
    self.is_left_out = true;
    shared->overflowed = true;
    return false;
}

static void release_ring(void *ring)
{
    STORE(((struct ring *)ring)->state, ENDED);
}

static void end_with_recorder(void)
{
    if (kill(shared->recorder, 0) && errno == ESRCH)
        kill(getpid(), SIGKILL);
}

static bool make_room(u64 count)
{
    if (self.ring == &no_ring && !claim_ring())
        return false;
    struct ring *ring = self.ring;
    while (ring->limit - ring->head < count) {
        ring->limit = LOAD(ring->tail) + RING_WORDS;
        if (ring->limit - ring->head >= count)
            break;
        end_with_recorder();
        usleep(100);
    }
    return true;
}

static void send_message(uint32_t kind, const void *data, u64 size)
{
    if (!make_room(1 + (size + 3) / 4))
        return;
    u64 head = self.ring->head;
    self.words[head++ % RING_WORDS] = 1u << 31 | kind << 24 | size;
    for (u64 done = 0; done < size; done += 4)
        memcpy(&self.words[head++ % RING_WORDS], data + done, size - done < 4 ? size - done : 4);
    STORE(self.ring->head, head);
}

static inline bool is_ring_full(void)
{
    return self.ring->head == self.ring->limit;
}

static inline void send_block(uint32_t cell)
{
    u64 head = self.ring->head;
    self.words[head % RING_WORDS] = cell;
    STORE(self.ring->head, head + 1);
}

static inline struct block *block_at(uint32_t cell)
{
    return (void *)shared->heap[cell];
}

/* Returns the first of some cells of the heap, or 0 if it is full. */
static u64 allocate(u64 size)
{
    u64 count = (size + CELL - 1) / CELL, cell = 1 + ADD(shared->cells_used, count);
    if (cell + count < sizeof shared->heap / CELL)
        return cell;
    shared->overflowed = true;
    return 0;
}

/* User mode: which file each block came from, and a few system calls. */

static u64 guest_base, known_areas[256], areas_known;

/* QEMU translates in one thread at a time. */
static u64 area_of(u64 address)
{
    for (u64 index = 0; index < areas_known; index++) {
        struct area *area = (void *)shared->heap[known_areas[index]];
        if (area->start <= address && address < area->end)
            return known_areas[index];
    }
    FILE *maps = fopen("/proc/self/maps", "re");
    char *line = NULL, *dash;
    size_t room;
    u64 cell = 0;
    while (maps && !cell && getline(&line, &room, maps) > 0) {
        u64 start = strtoull(line, &dash, 16), end = strtoull(dash + 1, NULL, 16);
        if (address + guest_base - start >= end - start)
            continue;
        cell = allocate(sizeof(struct area) + strlen(line) + 1);
        if (!cell)
            break;
        struct area *area = (void *)shared->heap[cell];
        *area = (struct area){ start - guest_base, end - guest_base, guest_base };
        strcpy(area->line, line);
        u64 index = areas_known % 256;
        known_areas[index] = cell;
        areas_known = index + 1;
    }
    free(line);
    if (maps)
        fclose(maps);
    return cell;
}

static u64 read_guest(u64 address)
{
    u64 word = 0;
    struct iovec here = { &word, 8 }, there = { (void *)(guest_base + address), 8 };
    process_vm_readv(getpid(), &here, 1, &there, 1, 0);
    return word;
}

static u64 read_guest_number(u64 address)
{
    u64 word = read_guest(address);
    return is_big_endian ? __builtin_bswap64(word) : word;
}

/* Signals. QEMU tells plug-ins nothing of them, and a handler may also be called as a function.
 *
 * But QEMU sets the thread's signal mask whenever it delivers one. So each thread keeps MARKER
 * blocked, which the C library reserves and QEMU never blocks. If the marker has gone when a
 * handler begins, a signal has come. System calls can remove it too, so it is put back after each. */

#define SIGNAL_BIT(number) (1ull << ((number) - 1))
#define FAULTS (SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS) | SIGNAL_BIT(SIGFPE) | SIGNAL_BIT(SIGILL))
/* The host's mask does not show that the guest has blocked these. */
#define NOT_MIRRORED (FAULTS | SIGNAL_BIT(SIGTRAP) | SIGNAL_BIT(SIGABRT) | -SIGNAL_BIT(32))
enum { MARKER = 32 };

static struct handler { u64 address, signal, may_stay_unblocked; } handlers[HANDLERS];
static u64 handlers_used;
/* True at the low 16 bits of each handler's address. */
static bool may_be_handler[1 << 16];

/* Returns the mask as it was. */
static u64 set_marker(int how)
{
    u64 marker = SIGNAL_BIT(MARKER), mask = 0;
    syscall(SYS_rt_sigprocmask, how, &marker, &mask, sizeof mask);
    return mask;
}

static void note_handler(u64 number, u64 address, u64 flags)
{
    u64 signal = SIGNAL_BIT(number), index = 0;
    struct handler new = { address, signal, flags & SA_NODEFER || signal & NOT_MIRRORED };
    for (; index < LOAD(handlers_used) && index < HANDLERS; index++)
        if (!memcmp(&handlers[index], &new, sizeof new))
            return;
    if (address > (u64)SIG_IGN && (index = ADD(handlers_used, 1)) < HANDLERS) {
        handlers[index] = new;
        STORE(may_be_handler[address & 0xffff], true);
    }
}

/* The signals that have this handler and that the mask allows to have just been delivered. */
static u64 signals_of(u64 address, u64 mask)
{
    u64 signals = 0;
    for (u64 index = 0; index < LOAD(handlers_used) && index < HANDLERS; index++) {
        struct handler *each = &handlers[index];
        if (each->address == address && (each->may_stay_unblocked || mask & each->signal))
            signals |= each->signal;
    }
    return signals;
}

__attribute__((noinline)) static void executed_slowly(uint32_t cell)
{
    u64 address = block_at(cell)->start;
    if (is_ring_full() || signals_of(address, -1)) {
        u64 mask = set_marker(SIG_BLOCK);
        u64 signals = mask & SIGNAL_BIT(MARKER) ? 0 : signals_of(address, mask);
        struct ring *ring = self.ring;
        u64 fault = ring->fault.head == ring->head ? ring->fault.signal : 0;
        u64 report[] = { ring->progress, !!(signals & FAULTS), signals, fault, ring->fault.code,
                         ring->fault.address };
        if (signals)
            send_message(SIGNAL, report, sizeof report);
    }
    self.ring->progress = 0;
    if (make_room(1))
        send_block(cell);
}

/* `data` has the block's cell, and above that the low bits of its address. */
static void executed(unsigned cpu, void *data)
{
    if (__builtin_expect(is_ring_full() || may_be_handler[(u64)data >> 32], false))
        return executed_slowly((u64)data);
    self.ring->progress = 0;
    send_block((u64)data);
}

/* A guest's bad access is one of QEMU's too, so QEMU's handlers are the place to learn its address.
 * If the thread runs another block afterwards, QEMU has dealt with it or a handler has begun. */

static struct sigaction qemu_actions[2];

static void faulted(int number, siginfo_t *info, void *context)
{
    struct ring *ring = self.ring;
    if (info->si_code > 0) {
        ring->fault.head = ring->head;
        ring->fault.signal = number;
        ring->fault.code = info->si_code;
        ring->fault.address = (u64)info->si_addr - guest_base;
    }
    qemu_actions[number == SIGBUS].sa_sigaction(number, info, context);
}

/* QEMU sets its handlers after it has loaded the plug-in, and then leaves them. */
static void watch_faults(void)
{
    for (int is_bus = 0; is_bus < 2; is_bus++) {
        sigaction(is_bus ? SIGBUS : SIGSEGV, NULL, &qemu_actions[is_bus]);
        struct sigaction ours = qemu_actions[is_bus];
        ours.sa_sigaction = faulted;
        if (ours.sa_flags & SA_SIGINFO)
            sigaction(is_bus ? SIGBUS : SIGSEGV, &ours, NULL);
    }
}

/* Nothing else says which instruction of a block has faulted. */
static void began_instruction(unsigned cpu, void *offset)
{
    self.ring->progress = (u64)offset;
}

/* That call is slow, so it is left out for the most common arithmetic on registers. */

static bool is_x86_arithmetic(const uint8_t *code)
{
    code += (code[0] & 0xf0) == 0x40; /* REX */
    int opcode = code[0] == 0x0f ? 0x100 | *++code : code[0];
    switch (opcode) {
    case 0x8d: case 0xb0 ... 0xbf:
        return true;
    case 0x00 ... 0x3f:
        return (opcode & 6) == 4 || (!(opcode & 4) && code[1] >= 0xc0);
    case 0x63: case 0x69: case 0x6b: case 0x80 ... 0x8b: case 0xc0: case 0xc1: case 0xd0 ... 0xd3:
    case 0x140 ... 0x14f: case 0x190 ... 0x19f: case 0x1af: case 0x1b6: case 0x1b7:
        return code[1] >= 0xc0;
    }
    return false;
}

/* An instruction that is not valid ends its block, and the last one is never asked about. */
static bool cannot_fault(const uint8_t *code)
{
    if (!strcmp(target_name, "x86_64"))
        return is_x86_arithmetic(code);
    if (!strcmp(target_name, "aarch64")) /* data processing, but not pointer authentication */
        return (code[3] & 0x1c) == 0x10 || ((code[3] & 0x0e) == 0x0a && code[3] != 0xda);
    if (!strcmp(target_name, "riscv64")) /* OP, OP-IMM, LUI, AUIPC, and compressed quadrant 1 */
        return (code[0] & 0x57) == 0x13 || (code[0] & 0x5f) == 0x17 || (code[0] & 3) == 1;
    int opcode = code[is_big_endian ? 0 : 3] >> 2; /* POWER: immediates and rotations */
    return (opcode >= 7 && opcode <= 15) || (opcode >= 20 && opcode <= 30);
}

/* An exec of a program for the same processor becomes an exec of QEMU, with the same options.
 * user.py ends those with: -plugin SETTINGS -0 NAME -- PROGRAM */

enum { SETTINGS = 1, NAME = 3, PROGRAM = 5, ELF_START = 20 };
static char *own_program, own_start[ELF_START];
static const char *log_path;
static uid_t own_user;

/* Leaves out what programs for one processor can differ in: their ABI and type. */
static bool read_elf_start(const char *path, char *start)
{
    struct stat status;
    if (access(path, X_OK) || stat(path, &status)
        || (status.st_mode & (S_IFMT | S_ISUID | S_ISGID)) != S_IFREG)
        return false;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    bool is_whole = read(file, start, ELF_START) == ELF_START;
    close(file);
    memset(start + 7, 0, 11);
    return is_whole;
}

/* A copy of a list of the guest's strings, after some free places. */
static char **host_list(u64 address, int places)
{
    u64 count = 0;
    while (address && read_guest(address + 8 * count))
        count++;
    char **list = calloc(places + count + 2, sizeof *list);
    for (u64 index = 0; list && index < count; index++)
        list[places + index] = (char *)guest_base + read_guest_number(address + 8 * index);
    return list;
}

/* Returns only if it cannot, and then QEMU makes the call as it is. */
static void exec_emulated(char *path, u64 arguments, u64 environment)
{
    char start[ELF_START], *settings = NULL;
    /* Another user may be unable to load QEMU or this plug-in. */
    if (!own_program || geteuid() != own_user || access(path, F_OK))
        return;
    char *program = strcmp(path, "/proc/self/exe") ? path : own_program;
    if (!read_elf_start(program, start) || memcmp(start, own_start, ELF_START))
        return;
    /* The next plug-in maps this, and the lock keeps the reader from stopping in between. */
    int held = open(log_path, O_RDWR);
    char *own_settings = qemu_words[plugin_word + SETTINGS], *old = strstr(own_settings, ",held=");
    char **words = host_list(arguments, plugin_word + PROGRAM);
    char **variables = host_list(environment, 0);
    int length = old ? old - own_settings : (int)strlen(own_settings);
    if (words && variables && !flock(held, LOCK_SH | LOCK_NB)
        && asprintf(&settings, "%.*s,held=%d", length, own_settings, held) > 0) {
        memcpy(words, qemu_words, (plugin_word + PROGRAM) * sizeof *words);
        words[plugin_word + SETTINGS] = settings;
        words[plugin_word + NAME] = words[plugin_word + PROGRAM] ?: "";
        words[plugin_word + PROGRAM] = program;
        send_message(NEXT_PROGRAM, path, strlen(path));
        execve(words[0], words, variables);
        free(settings);
    }
    close(held);
    free(words);
    free(variables);
}

static void prepare_for_execs(const char *log)
{
    own_user = geteuid();
    log_path = strdup(strchr(log, '=') + 1);
    if (read_elf_start(qemu_words[plugin_word + PROGRAM], own_start))
        own_program = realpath(qemu_words[plugin_word + PROGRAM], NULL);
}

static u64 role_of(int64_t number)
{
    return (u64)number < CALLS ? shared->roles[number] : IGNORED;
}

static u64 nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

/* The reader has only its own clock, so it is told of each call that took more than a moment. */
static void end_wait(struct ring *ring)
{
    enum { MOMENT = 50000 };
    u64 times[] = { ring->call_began, nanoseconds() };
    if (times[1] - times[0] > MOMENT) {
        STORE(ring->waited_head, ring->head + 1);
        send_message(WAIT, times, sizeof times);
    }
    STORE(ring->call_began, 0);
}

static void called(unsigned cpu, int64_t number, u64 first, u64 second, u64 third, u64 fourth)
{
    u64 role = role_of(number);
    if (shared->is_trace && self.ring != &no_ring)
        STORE(self.ring->call_began, nanoseconds());
    /* No other program may inherit the marker. */
    if (role == REPORTED || role == EXECS)
        set_marker(SIG_UNBLOCK);
    if (role == EXECS)
        exec_emulated((char *)guest_base + first, second, third);
    if (role == REPORTED || role == EXECS) {
        u64 report[] = { number, first, read_guest(second), read_guest(second + 8), second, third };
        send_message(CALL, report, sizeof report);
    } else if (role == SETS_HANDLER && first - 1 < 64 && second) {
        u64 handler = read_guest_number(second), flags = read_guest_number(second + 8);
        note_handler(first, handler, flags);
        /* Big-endian POWER's function pointers may point to a word that holds the address. */
        if (is_big_endian)
            note_handler(first, read_guest_number(handler), flags);
    } else if (role == UNMAPS || (role == MAPS && fourth & MAP_FIXED)) {
        for (u64 index = 0; index < areas_known; index++) {
            struct area *area = (void *)shared->heap[known_areas[index]];
            if (area->start < first + second && first < area->end)
                areas_known = 0;
        }
    }
}

static void returned(unsigned cpu, int64_t number, int64_t result)
{
    if (self.ring->call_began)
        end_wait(self.ring);
    if (role_of(number) == REPORTED || role_of(number) == EXECS)
        send_message(RETURN, (int64_t[]){ number, result }, 16);
    /* The next block takes the slow path, which puts the marker back. */
    self.ring->limit = self.ring->head;
}

static void called_with_id(u64 id, unsigned cpu, int64_t number, u64 first, u64 second, u64 third,
                           u64 fourth)
{
    called(cpu, number, first, second, third, fourth);
}

static void returned_with_id(u64 id, unsigned cpu, int64_t number, int64_t result)
{
    returned(cpu, number, result);
}

static void before_fork(void)
{
    self.parent_pid = getpid();
    self.parent_tid = syscall(SYS_gettid);
}

static void *watch_recorder(void *unused)
{
    for (;; sleep(1))
        end_with_recorder();
    return NULL;
}

/* The kernel tells only the recorder's own child of its death. QEMU must get every signal. */
static void start_watcher(void)
{
    pthread_t watcher;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&watcher, NULL, watch_recorder, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void after_fork_in_child(void)
{
    start_watcher();
    self.ring = &no_ring;
    pthread_setspecific(ring_owner, NULL);
}

/* System mode: whatever QEMU has logged or the guest's perf ring has gained goes first. */

static char *guest_memory, *qemu_log, *log_unsent;
static volatile u64 *guest_head;
static u64 guest_tail;

__attribute__((noinline)) static void send_guest_events(void)
{
    u64 size = strnlen(log_unsent, RING_WORDS), spent = (log_unsent - qemu_log) & -(1 << 20);
    if (size)
        send_message(QEMU_LOG, log_unsent, size);
    log_unsent += size;
    if (log_unsent - qemu_log - spent >= 1 << 20)
        madvise(qemu_log + spent, 1 << 20, MADV_REMOVE);
    static char records[1 << 16];
    u64 page_size = shared->guest_page_size;
    for (size = 0; guest_tail != *guest_head && size < sizeof records; size += 8, guest_tail += 8) {
        u64 at = guest_tail % shared->guest_ring_size;
        memcpy(records + size, guest_memory + shared->guest_pages[at / page_size] + at % page_size, 8);
    }
    if (size)
        send_message(GUEST_RECORDS, records, size);
}

static uint32_t latest_cell;

static void executed_in_guest(unsigned cpu, void *cell)
{
    if (__builtin_expect(*log_unsent | (*guest_head ^ guest_tail), false))
        send_guest_events();
    latest_cell = (u64)cell;
    if (__builtin_expect(!is_ring_full(), true) || make_room(1))
        send_block((u64)cell);
}

/* From version 9, QEMU translates x86 and Arm code once for each physical page, and runs that at
 * every address where a process maps it. The reader gets a copy of the block for each address. */

enum { COPY_BITS = 20 };
static const char *pc_name;

static u64 read_pc(void)
{
    static struct array *value;
    static void *handle;
    if (!value) {
        struct array *all = qemu_plugin_get_registers();
        for (unsigned index = 0; index < all->length; index++) {
            struct register_description *each;
            each = (void *)(all->data + index * g_array_get_element_size(all));
            handle = strcmp(each->name, pc_name) ? handle : each->handle;
        }
        value = g_byte_array_new();
    }
    value->length = 0;
    qemu_plugin_read_register(handle, value);
    return *(u64 *)value->data;
}

static uint32_t copy_at(uint32_t cell, u64 address)
{
    static struct { uint32_t cell, copy; } copies[1 << COPY_BITS];
    struct block *block = block_at(cell);
    /* If the place in the page differs, this QEMU leaves the register stale, and shares nothing. */
    if (address == block->start || (address ^ block->start) & 0xfff)
        return cell;
    __auto_type known = &copies[(address ^ cell) * 0x9e3779b97f4a7c15 >> (64 - COPY_BITS)];
    if (known->cell == cell && block_at(known->copy)->start == address)
        return known->copy;
    known->cell = cell;
    known->copy = allocate(sizeof *block + block->size);
    if (known->copy) {
        struct block *copy = block_at(known->copy);
        u64 last = block->last - block->start + address;
        *copy = (struct block){ address, last, block->size, block->area };
        memcpy(copy->code, block->code, block->size);
    }
    return known->copy;
}

struct movable { uint32_t cell, latest_copy; };

static void executed_anywhere(unsigned cpu, void *data)
{
    struct movable *movable = data;
    struct block *before = block_at(latest_cell);
    u64 address = block_at(movable->latest_copy)->start;
    /* Reading a register is slow, and needless after a direct branch that the reader has decoded. */
    if ((address != before->fall_through && address != before->target) || !address) {
        u64 pc = read_pc();
        if (pc != address)
            movable->latest_copy = copy_at(movable->cell, pc);
    }
    executed_in_guest(cpu, (void *)(u64)movable->latest_copy);
}

/* Both modes. */

static void instrument(void *tb, u64 cell, u64 start)
{
    struct movable *movable;
    if (!is_system) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        if (shared->is_trace)
            pthread_once(&once, watch_faults);
        void *data = (void *)(cell | (start & 0xffff) << 32);
        qemu_plugin_register_vcpu_tb_exec_cb(tb, executed, NO_REGISTERS, data);
        size_t count = shared->is_trace && cell ? qemu_plugin_tb_n_insns(tb) : 0;
        for (size_t index = 1; index < count; index++) {
            void *insn = qemu_plugin_tb_get_insn(tb, index);
            u64 offset = qemu_plugin_insn_vaddr(insn) - start;
            if (index == count - 1 || !cannot_fault((uint8_t *)block_at(cell)->code + offset))
                qemu_plugin_register_vcpu_insn_exec_cb(insn, began_instruction, NO_REGISTERS,
                                                       (void *)offset);
        }
    } else if (pc_name && cell && !(start >> 63) && (movable = malloc(sizeof *movable))) {
        *movable = (struct movable){ cell, cell };
        qemu_plugin_register_vcpu_tb_exec_cb(tb, executed_anywhere, READS_REGISTERS, movable);
    } else {
        qemu_plugin_register_vcpu_tb_exec_cb(tb, executed_in_guest, NO_REGISTERS, (void *)cell);
    }
}

static void translated(void *tb)
{
    size_t count = qemu_plugin_tb_n_insns(tb);
    if (!count)
        return;
    void *first = qemu_plugin_tb_get_insn(tb, 0), *last = qemu_plugin_tb_get_insn(tb, count - 1);
    u64 start = qemu_plugin_insn_vaddr(first), size = 0;
    for (size_t index = 0; index < count; index++)
        size += qemu_plugin_insn_size(qemu_plugin_tb_get_insn(tb, index));
    u64 cell = allocate(sizeof(struct block) + size);
    if (cell) {
        struct block *block = block_at(cell);
        *block = (struct block){ start, qemu_plugin_insn_vaddr(last), size };
        char *code = block->code, *host = qemu_plugin_insn_haddr(first);
        for (size_t index = 0; index < count; index++, code += size) {
            void *insn = qemu_plugin_tb_get_insn(tb, index);
            void *bytes = qemu_plugin_insn_data(insn, code, size = qemu_plugin_insn_size(insn));
            if (version < 3)
                memcpy(code, bytes, size);
        }
        if (is_system) {
            block->area = (u64)host;
        } else if (host) {
            guest_base = (u64)host - start;
            block->area = area_of(start);
        }
    }
    instrument(tb, cell, start);
}

static void translated_with_id(u64 id, void *tb)
{
    translated(tb);
}

static void begin(void)
{
    guest_head = (u64 *)(guest_memory + shared->guest_head);
    guest_tail = *guest_head;
    log_unsent = qemu_log + strlen(qemu_log);
    qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, FOR_VERSION(translated), NULL);
}

/* The guest boots at full speed. A reset then discards the blocks translated so far. */
static void translated_while_booting(void)
{
    if (LOAD(shared->armed))
        qemu_plugin_reset(plugin_id, begin, NULL);
}

static void *map_file(const char *argument, u64 least_size)
{
    struct stat status;
    const char *value = strchr(argument, '=') + 1;
    int file = *value == '/' ? open(value, O_RDWR) : atoi(value);
    if (file < 0 || (least_size && ftruncate(file, least_size)) || fstat(file, &status))
        return MAP_FAILED;
    /* The lock lasts while any process has the mapping, which tells the reader when to stop. */
    flock(file, LOCK_SH);
    void *memory = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (memory != MAP_FAILED)
        madvise(memory, status.st_size, MADV_DONTDUMP);
    return memory;
}

enum { TRIAL_PASSED = 42 };

/* After the version, the arguments name the shared memory and, in system mode, the guest's memory
 * and QEMU's log. After an exec, a last one gives a descriptor of the shared memory.
 * With the version alone, this is only a trial of whether QEMU takes the plug-in. */
EXPORTED int qemu_plugin_install(u64 id, const struct qemu_info *info, int count, char **arguments)
{
    plugin_id = id;
    version = info->version;
    is_system = info->is_system;
    target_name = strdup(info->target);
    if (version > 7)
        return EINVAL;
    if (count == 1)
        _exit(TRIAL_PASSED);
    if ((shared = map_file(arguments[is_system ? 1 : count - 1], 0)) == MAP_FAILED)
        return errno;
    if (is_system || (u64)getppid() == shared->recorder)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    else
        start_watcher();
    pthread_key_create(&ring_owner, release_ring);
    if (is_system) {
        if (version >= 2 && !strcmp(info->target, "x86_64"))
            pc_name = "rip";
        if (version >= 2 && !strcmp(info->target, "aarch64"))
            pc_name = "pc";
        guest_memory = map_file(arguments[2], 0);
        qemu_log = map_file(arguments[3], 1ull << 40);
        qemu_plugin_register_vcpu_tb_trans_cb(id, translated_while_booting, NULL);
        return guest_memory == MAP_FAILED || qemu_log == MAP_FAILED ? errno : 0;
    }
    is_big_endian = !strcmp(info->target, "ppc64");
    prepare_for_execs(arguments[1]);
    pthread_atfork(before_fork, NULL, after_fork_in_child);
    qemu_plugin_register_vcpu_tb_trans_cb(id, FOR_VERSION(translated), NULL);
    qemu_plugin_register_vcpu_syscall_cb(id, FOR_VERSION(called), NULL);
    qemu_plugin_register_vcpu_syscall_ret_cb(id, FOR_VERSION(returned), NULL);
    return 0;
}
