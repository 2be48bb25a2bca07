# Counts, sorts and rewrites the words of a text.
my ($scale, $path) = @ARGV;
open my $file, '<', $path or die "$path: $!";
my @lines = <$file>;
splice @lines, 100000;
my $total = 0;
for (1 .. 10 * $scale) {
    my %seen;
    for my $line (@lines) {
        $seen{lc $_}++ for $line =~ /(\w+)/g;
        (my $copy = $line) =~ s/\s+/ /g;
        $total += length join ',', reverse split / /, $copy;
    }
    $total += length for sort { $seen{$b} <=> $seen{$a} or $a cmp $b } keys %seen;
}
print "$total\n";
