// Sorts through a callback, loads a library and jumps out of calls, with glibc's own code.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
static jmp_buf env;
static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }
__attribute__((noipa)) static void dive(int n) { if (!n) longjmp(env, 1); dive(n - 1); puts("never"); }
int main(void) {
    int v[50];
    for (int i = 0; i < 50; i++) v[i] = i * 37 % 50;
    qsort(v, 50, sizeof *v, compare);
    if (!setjmp(env)) dive(5);
#ifdef DYNAMIC
    double (*root)(double) = dlsym(dlopen("libm.so.6", RTLD_LAZY), "cbrt");
    v[0] = root(27);
#endif
    printf("%d %d %f\n", v[0], v[49], v[7] / 3.0);
    return 0;
}
