// Threads, maps, strings and garbage. The argument scales the work.
import java.util.*;
import java.util.stream.*;

public class Mix {
    static long work(int seed, int rounds) {
        Map<String, Integer> counts = new TreeMap<>();
        Random random = new Random(seed);
        for (int i = 0; i < rounds; i++) counts.merge("key" + random.nextInt(5000), 1, Integer::sum);
        return counts.entrySet().stream().mapToLong(e -> e.getKey().hashCode() % 97 * e.getValue()).sum();
    }

    public static void main(String[] arguments) {
        int rounds = (int) (2_000_000 * Double.parseDouble(arguments[0]));
        System.out.println(IntStream.range(0, 4).parallel().mapToLong(n -> work(n, rounds)).sum());
    }
}
