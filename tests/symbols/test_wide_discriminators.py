"""libdw refuses a line table that has a discriminator of over 24 bits."""

from support.synthetic import addresses, compile_program, mapping, space_with


def test_pseudo_probes_cost_no_lines(tmp_path):
    source = '__attribute__((noinline)) void f(void) { __asm__(""); }\nint main() { f(); f(); }'
    flags = "-O1", "-g", "-no-pie", "-fpseudo-probe-for-profiling"
    binary = compile_program(tmp_path, source, *flags, compiler="clang-19")
    space, known = space_with(mapping(binary, 0)), addresses(binary)
    assert [space.line(known[name]).line for name in ("f", "main")] == [1, 2]
