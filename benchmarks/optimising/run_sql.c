/* Runs a file of SQL, one statement a line, and prints a checksum of the rows. */
#include <stdio.h>
#include "sqlite3.h"

static unsigned long checksum;

static int add_row(void *unused, int count, char **values, char **names) {
  for (int i = 0; i < count; i++)
    for (const char *c = values[i] ? values[i] : ""; *c; c++) checksum = checksum * 31 + *c;
  return 0;
}

int main(int argc, char **argv) {
  static char line[4096];
  sqlite3 *database;
  FILE *input = argc == 2 ? fopen(argv[1], "r") : NULL;
  if (!input || sqlite3_open(":memory:", &database)) return 2;
  while (fgets(line, sizeof line, input))
    if (sqlite3_exec(database, line, add_row, NULL, NULL)) {
      fprintf(stderr, "%s: %s", sqlite3_errmsg(database), line);
      return 1;
    }
  printf("%lx\n", checksum);
  return 0;
}
