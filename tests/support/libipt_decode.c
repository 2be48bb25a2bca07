/* Decodes raw Intel PT with libipt, the reference.
 *
 *   libipt_decode list|count MODEL TRACE [FILE OFFSET SIZE ADDRESS]...
 *
 * `list` prints each instruction's address, and `error` for an error or an overflow.
 * `count` uses the block decoder, libipt's fastest, and prints the total. */
#include <fcntl.h>
#include <intel-pt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void list(struct pt_config *config, struct pt_image *image) {
    struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(config);
    pt_insn_set_image(decoder, image);
    for (int status; (status = pt_insn_sync_forward(decoder)) != -pte_eos;) {
        while (status >= 0) {
            struct pt_event event;
            struct pt_insn instruction = {0};
            if (status & pts_event_pending) {
                status = pt_insn_event(decoder, &event, sizeof event);
                if (status >= 0 && event.type == ptev_overflow)
                    puts("error");
            } else if (status & pts_eos) {
                return;
            } else {
                status = pt_insn_next(decoder, &instruction, sizeof instruction);
                if (instruction.iclass != ptic_error)
                    printf("%#lx\n", instruction.ip);
            }
        }
        if (status == -pte_eos)
            return;
        puts("error");
    }
}

static void count(struct pt_config *config, struct pt_image *image) {
    struct pt_block_decoder *decoder = pt_blk_alloc_decoder(config);
    unsigned long total = 0;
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
        }
    }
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
    (strcmp(argv[1], "count") ? list : count)(&config, image);
    return 0;
}
