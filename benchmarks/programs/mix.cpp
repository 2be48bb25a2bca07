// Work for a compiler: more at each LEVEL.
#if LEVEL >= 1
#include <map>
int look_up(std::map<int, int> &table) { return table[3]; }
#endif
#if LEVEL >= 2
#include <regex>
bool matches(const char *text) { return std::regex_match(text, std::regex("a+b")); }
#endif
