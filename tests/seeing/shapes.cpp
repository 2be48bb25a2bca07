// Overloads, long names, nested loops, many targets and code that never runs, for the page.
#define APART __attribute__((noipa))
volatile int sink;

APART void parse(int turns) {
    for (int i = 0; i < turns; i++) sink = i;  // whole
}
APART void parse(double turns) {
    for (double i = 0; i < turns; i++) sink = i;  // fractional
}

template <class...> struct a_wrapper_with_a_long_name {};
template <class... T> using Twice = a_wrapper_with_a_long_name<a_wrapper_with_a_long_name<T...>, T...>;
template <class T> using Long = Twice<Twice<Twice<int>, char>, T>;
template <class T> struct table {
    APART static void insert(int turns) {
        for (int i = 0; i < turns; i++) sink = i;
    }
};

template <int N> APART void handle() { sink = N; }
void (*volatile handlers[])() = {handle<0>, handle<1>, handle<2>, handle<3>,
                                 handle<4>, handle<5>, handle<6>, handle<7>};

APART void tiny() { sink = 0; }
APART void rarely() { tiny(); sink = 1; }

APART void drive(int rounds) {
    for (int round = 0; round < rounds; round++) {
        for (int i = 0; i < 8; i++) handlers[i]();
        parse(30);
        parse(20.0);
        table<Long<float>>::insert(12);
        table<Long<double>>::insert(10);
        if (round & 1) sink = 5;  // coin
        if (sink == 123456789) {
            sink = 1; sink = 2; sink = 3; sink = 4; sink = 5; sink = 6; sink = 7; sink = 8;  // never
        }
    }
    tiny();
}

int main(int count, char **) {
    drive(1000);
    rarely();
    // With an argument, the other overload is the hottest function.
    if (count > 1) parse(100000.0);
}
