/* Decodes raw Intel PT with libipt, the reference.
 *
 *   libipt_decode list|count|raw|report MODEL TRACE [FILE OFFSET SIZE ADDRESS]...
 *
 * `list` prints each instruction's address, and `error` for an error or an overflow.
 * The rest do the work of brstack's commands as fast as libipt allows, for the benchmarks.
 * `count` uses the block decoder, libipt's fastest, and prints the total.
 * `raw` is `list` with no errors and no printf. Only the instruction decoder knows each address.
 * `report` counts the edges between blocks, and prints the hottest. It looks up no names. */
#include <fcntl.h>
#include <intel-pt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { EDGE_BITS = 18, EDGES = 1 << EDGE_BITS };

static struct edge {
    uint64_t from, to, count;
} edges[EDGES];
static char text[1 << 16], *text_end = text;

static void flush(void) {
    fwrite(text, 1, text_end - text, stdout);
    text_end = text;
}

static void put_address(uint64_t address) {
    char *out = text_end;
    *out++ = '0';
    *out++ = 'x';
    for (int shift = (63 - __builtin_clzl(address | 1)) & ~3; shift >= 0; shift -= 4)
        *out++ = "0123456789abcdef"[address >> shift & 15];
    *out++ = '\n';
    if ((text_end = out) > text + sizeof text - 32)
        flush();
}

static void add_edge(uint64_t from, uint64_t to) {
    uint64_t at = (from ^ to << 20) * 0x9e3779b97f4a7c15 >> (64 - EDGE_BITS);
    while (edges[at].count && (edges[at].from != from || edges[at].to != to))
        at = (at + 1) % EDGES;
    edges[at] = (struct edge){from, to, edges[at].count + 1};
}

static int hotter(const void *one, const void *other) {
    uint64_t a = ((const struct edge *)one)->count, b = ((const struct edge *)other)->count;
    return (a < b) - (a > b);
}

static void print_edges(void) {
    int used = 0;
    for (int at = 0; at < EDGES; at++)
        if (edges[at].count)
            edges[used++] = edges[at];
    qsort(edges, used, sizeof *edges, hotter);
    for (int at = 0; at < used; at++)
        printf("%lu %#lx %#lx\n", edges[at].count, edges[at].from, edges[at].to);
}

static void list(struct pt_config *config, struct pt_image *image, int is_raw) {
    struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(config);
    pt_insn_set_image(decoder, image);
    for (int status; (status = pt_insn_sync_forward(decoder)) != -pte_eos;) {
        while (status >= 0) {
            struct pt_event event;
            struct pt_insn instruction = {0};
            if (status & pts_event_pending) {
                status = pt_insn_event(decoder, &event, sizeof event);
                if (status >= 0 && event.type == ptev_overflow && !is_raw)
                    puts("error");
            } else if (status & pts_eos) {
                return;
            } else {
                status = pt_insn_next(decoder, &instruction, sizeof instruction);
                if (instruction.iclass != ptic_error && is_raw)
                    put_address(instruction.ip);
                else if (instruction.iclass != ptic_error)
                    printf("%#lx\n", instruction.ip);
            }
        }
        if (status == -pte_eos)
            return;
        if (!is_raw)
            puts("error");
    }
}

static void count(struct pt_config *config, struct pt_image *image, int is_report) {
    config->flags.variant.block.end_on_call = config->flags.variant.block.end_on_jump = is_report;
    struct pt_block_decoder *decoder = pt_blk_alloc_decoder(config);
    unsigned long total = 0, from = 0;
    pt_blk_set_image(decoder, image);
    for (int status = 0; status != -pte_eos && (status = pt_blk_sync_forward(decoder)) >= 0;) {
        while (status >= 0) {
            struct pt_event event;
            struct pt_block block = {0};
            if (status & pts_event_pending)
                status = pt_blk_event(decoder, &event, sizeof event);
            else
                status = pt_blk_next(decoder, &block, sizeof block);
            total += block.ninsn;
            if (is_report && block.ninsn) {
                add_edge(from, block.ip);
                from = block.end_ip;
            }
        }
    }
    if (is_report)
        print_edges();
    else
        printf("%lu\n", total);
}

int main(int argc, char **argv) {
    struct pt_image_section_cache *sections = pt_iscache_alloc(NULL);
    struct pt_image *image = pt_image_alloc(NULL);
    struct pt_config config;
    int file = open(argv[3], O_RDONLY);
    size_t size = lseek(file, 0, SEEK_END);

    pt_config_init(&config);
    config.begin = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    config.end = config.begin + size;
    config.cpu = (struct pt_cpu){pcv_intel, 6, atoi(argv[2]), 0};
    pt_cpu_errata(&config.errata, &config.cpu);
    /* Without room here, libipt drops a section's block cache each time it leaves the section. */
    pt_iscache_set_limit(sections, 1ul << 34);
    for (int at = 4; at + 3 < argc; at += 4) {
        int section = pt_iscache_add_file(sections, argv[at], strtoul(argv[at + 1], NULL, 0),
                                          strtoul(argv[at + 2], NULL, 0),
                                          strtoul(argv[at + 3], NULL, 0));
        if (section < 0 || pt_image_add_cached(image, sections, section, NULL) < 0)
            return 1;
    }
    if (!strcmp(argv[1], "count") || !strcmp(argv[1], "report"))
        count(&config, image, !strcmp(argv[1], "report"));
    else
        list(&config, image, !strcmp(argv[1], "raw"));
    flush();
    return 0;
}
