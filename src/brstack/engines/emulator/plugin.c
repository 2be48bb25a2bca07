/* A QEMU plug-in that passes the executed blocks to brstack through shared memory.
 *
 * It interprets none of them. log.py describes the memory from the reader's side.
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
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)
#define ADD(word, value) __atomic_fetch_add(&(word), value, __ATOMIC_ACQ_REL)

typedef uint64_t u64;

/* QEMU's interface, versions 1 to 6. */

struct qemu_info { const char *target; int oldest, version; bool is_system; };
typedef void executed_fn(unsigned cpu, void *data);
typedef void call_fn(u64 id, unsigned cpu, int64_t number, u64, u64, u64, u64, u64, u64, u64, u64);
void qemu_plugin_register_vcpu_tb_trans_cb(u64 id, void (*)(u64 id, void *tb));
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, executed_fn *, int flags, void *data);
void qemu_plugin_register_vcpu_syscall_cb(u64 id, call_fn *);
void qemu_plugin_register_vcpu_syscall_ret_cb(u64 id, void (*)(u64, unsigned, int64_t, int64_t));
void qemu_plugin_reset(u64 id, void (*)(u64 id));
size_t qemu_plugin_tb_n_insns(void *tb);
void *qemu_plugin_tb_get_insn(void *tb, size_t index);
u64 qemu_plugin_insn_vaddr(void *insn);
char *qemu_plugin_insn_haddr(void *insn);
size_t qemu_plugin_insn_size(void *insn);
/* Before version 3 this takes only the instruction, and returns its bytes. */
void *qemu_plugin_insn_data(void *insn, void *copy, size_t size);
/* Came with version 2. */
int qemu_plugin_num_vcpus(void) __attribute__((weak));

EXPORTED int qemu_plugin_version;

static char **qemu_words;

/* QEMU 9 refuses version 1, and QEMU 8 any later one. Both look before calling us. */
__attribute__((constructor)) static void choose_version(int count, char **words)
{
    qemu_words = words;
    qemu_plugin_version = qemu_plugin_num_vcpus ? 2 : 1;
}

/* The shared memory. */

enum { RINGS = 2048, RING_WORDS = 1 << 20, CELL = 64, HANDLERS = 1024, CALLS = 512 };
enum { FREE, CLAIMED, LIVE, ENDED };
enum { CALL, RETURN, QEMU_LOG, GUEST_RECORDS, NEXT_PROGRAM };
enum { IGNORED, REPORTED, UNMAPS, MAPS, SETS_HANDLER, EXECS };

struct ring {
    u64 state, serial, pid, tid, parent_pid, parent_tid;
    _Alignas(128) u64 head;
    u64 limit;
    _Alignas(128) u64 tail;
};

/* A translated block, in the heap. The reader keeps its own findings in the spare words.
 * `area` is the cell of its area, or in system mode QEMU's pointer to its code. */
struct block {
    u64 start, last, size, area, spare[4];
    char code[];
};

/* A line of /proc/self/maps, in the heap. Its addresses lie `shift` above the guest's. */
struct area {
    u64 start, end, shift;
    char line[];
};

static struct {
    u64 recorder, armed, overflowed, rings_claimed, rings_used, cells_used, handlers_used;
    /* Where in the guest's memory its perf ring lies. */
    u64 guest_head, guest_page_size, guest_ring_size, guest_pages[4];
    u64 roles[CALLS];
    struct { u64 signal, address, described; } handlers[HANDLERS];
    _Alignas(65536) struct ring rings[RINGS];
    _Alignas(65536) uint32_t words[RINGS][RING_WORDS];
    char heap[1 << 26][CELL];
} *shared;

static int version;
static bool is_system;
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

static void executed_slowly(unsigned cpu, void *cell);

static inline void executed(unsigned cpu, void *cell)
{
    struct ring *ring = self.ring;
    u64 head = ring->head;
    if (__builtin_expect(head == ring->limit, false))
        return executed_slowly(cpu, cell);
    self.words[head % RING_WORDS] = (uintptr_t)cell;
    STORE(ring->head, head + 1);
}

__attribute__((noinline)) static void executed_slowly(unsigned cpu, void *cell)
{
    if (make_room(1))
        executed(cpu, cell);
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

static void note_handler(u64 signal, u64 address)
{
    u64 index = 0;
    for (; index < LOAD(shared->handlers_used) && index < HANDLERS; index++)
        if (shared->handlers[index].signal == signal && shared->handlers[index].address == address)
            return;
    if ((index = ADD(shared->handlers_used, 1)) < HANDLERS) {
        shared->handlers[index].address = address;
        /* Big-endian POWER's function pointers point to a word that holds the address. */
        shared->handlers[index].described = read_guest(__builtin_bswap64(address));
        STORE(shared->handlers[index].signal, signal);
    }
}

/* An exec of a program for the same processor becomes an exec of QEMU, with the same options.
 * user.py ends those with: -plugin SETTINGS -0 NAME -- PROGRAM */

enum { SETTINGS = 1, NAME = 3, PROGRAM = 5, ELF_START = 20 };
static int plugin_word;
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
    for (u64 index = 0; list && index < count; index++) {
        u64 word = read_guest(address + 8 * index);
        bool is_big_endian = own_start[5] == 2;
        list[places + index] = (char *)guest_base + (is_big_endian ? __builtin_bswap64(word) : word);
    }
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
    while (qemu_words[plugin_word] && strcmp(qemu_words[plugin_word], "-plugin"))
        plugin_word++;
    if (qemu_words[plugin_word] && read_elf_start(qemu_words[plugin_word + PROGRAM], own_start))
        own_program = realpath(qemu_words[plugin_word + PROGRAM], NULL);
}

static u64 role_of(int64_t number)
{
    return (u64)number < CALLS ? shared->roles[number] : IGNORED;
}

static void called(u64 id, unsigned cpu, int64_t number, u64 first, u64 second, u64 third,
                   u64 fourth, u64 fifth, u64 sixth, u64 seventh, u64 eighth)
{
    u64 role = role_of(number);
    if (role == EXECS)
        exec_emulated((char *)guest_base + first, second, third);
    if (role == REPORTED || role == EXECS) {
        u64 report[] = { number, first, read_guest(second), read_guest(second + 8) };
        send_message(CALL, report, sizeof report);
    } else if (role == SETS_HANDLER && first && second) {
        note_handler(first, read_guest(second));
    } else if (role == UNMAPS || (role == MAPS && fourth & MAP_FIXED)) {
        for (u64 index = 0; index < areas_known; index++) {
            struct area *area = (void *)shared->heap[known_areas[index]];
            if (area->start < first + second && first < area->end)
                areas_known = 0;
        }
    }
}

static void returned(u64 id, unsigned cpu, int64_t number, int64_t result)
{
    if (role_of(number) == REPORTED || role_of(number) == EXECS)
        send_message(RETURN, (int64_t[]){ number, result }, 16);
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

__attribute__((noinline)) static void send_news(void)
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

static void executed_in_guest(unsigned cpu, void *cell)
{
    if (__builtin_expect(*log_unsent | (*guest_head ^ guest_tail), false))
        send_news();
    executed(cpu, cell);
}

static void translated(u64 id, void *tb)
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
        struct block *block = (void *)shared->heap[cell];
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
    executed_fn *callback = is_system ? executed_in_guest : executed;
    qemu_plugin_register_vcpu_tb_exec_cb(tb, callback, 0, (void *)cell);
}

static void begin(u64 id)
{
    guest_head = (u64 *)(guest_memory + shared->guest_head);
    guest_tail = *guest_head;
    log_unsent = qemu_log + strlen(qemu_log);
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
}

/* The guest boots at full speed. A reset then discards the blocks translated so far. */
static void translated_while_booting(u64 id, void *tb)
{
    if (LOAD(shared->armed))
        qemu_plugin_reset(id, begin);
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

/* The arguments name the shared memory and, in system mode, the guest's memory and QEMU's log.
 * After an exec, a second one gives a descriptor of the shared memory. */
EXPORTED int qemu_plugin_install(u64 id, const struct qemu_info *info, int count, char **arguments)
{
    version = info->version;
    is_system = info->is_system;
    if (version > 6 || count < (is_system ? 3 : 1))
        return EINVAL;
    if ((shared = map_file(arguments[is_system ? 0 : count - 1], 0)) == MAP_FAILED)
        return errno;
    if (is_system || (u64)getppid() == shared->recorder)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    else
        start_watcher();
    pthread_key_create(&ring_owner, release_ring);
    if (is_system) {
        guest_memory = map_file(arguments[1], 0);
        qemu_log = map_file(arguments[2], 1ull << 40);
        qemu_plugin_register_vcpu_tb_trans_cb(id, translated_while_booting);
        return guest_memory == MAP_FAILED || qemu_log == MAP_FAILED ? errno : 0;
    }
    prepare_for_execs(arguments[0]);
    pthread_atfork(before_fork, NULL, after_fork_in_child);
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
    qemu_plugin_register_vcpu_syscall_cb(id, called);
    qemu_plugin_register_vcpu_syscall_ret_cb(id, returned);
    return 0;
}
