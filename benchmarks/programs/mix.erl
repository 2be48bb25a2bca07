%% Processes, maps, binaries and garbage. The argument scales the work.
-mode(compile).

work(_, 0, Counts) -> lists:sum([byte_size(Key) * N || {Key, N} <- maps:to_list(Counts)]);
work(Seed, Left, Counts) ->
    Next = (Seed * 1103515245 + 12345) rem (1 bsl 31),
    Key = <<"key", (integer_to_binary(Next rem 5000))/binary>>,
    work(Next, Left - 1, maps:update_with(Key, fun(N) -> N + 1 end, 1, Counts)).

main([Scale]) ->
    Rounds = round(1000000 * list_to_float(Scale)),
    Self = self(),
    [spawn(fun() -> Self ! work(N, Rounds, #{}) end) || N <- lists:seq(1, 4)],
    io:format("~p~n", [lists:sum([receive Sum -> Sum end || _ <- lists:seq(1, 4)])]).
