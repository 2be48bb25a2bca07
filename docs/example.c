/* The manual's example. It counts the different words in some made-up text, ROUNDS times. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SIZE = 20000, SLOTS = 4096 };
static char text[SIZE + 1];
static struct word { const char *start; int length, count; } table[SLOTS];

static unsigned hash(const char *start, int length) {
    unsigned value = 5381;
    while (length--)
        value = value * 33 + *start++;
    return value % SLOTS;
}

__attribute__((noinline)) int add(const char *start, int length) {
    for (unsigned slot = hash(start, length);; slot = (slot + 1) % SLOTS) {
        struct word *word = &table[slot];
        if (!word->count) {
            *word = (struct word){start, length, 1};
            return 1;
        }
        if (word->length == length && !memcmp(word->start, start, length)) {
            word->count++;
            return 0;
        }
    }
}

__attribute__((noinline)) int scan(const char *at) {
    int different = 0;
    while (*at) {
        const char *start = at;
        while (*at >= 'a')
            at++;
        if (at > start)
            different += add(start, at - start);
        else
            at++;
    }
    return different;
}

int main(int count, char **words) {
    int rounds = count > 1 ? atoi(words[1]) : 10, different = 0;
    for (int i = 0; i < SIZE; i++)
        text[i] = "etaoin  "[rand() % 8];
    while (rounds-- > 0) {
        memset(table, 0, sizeof table);
        different = scan(text);
    }
    printf("%d different words\n", different);
    return 0;
}
