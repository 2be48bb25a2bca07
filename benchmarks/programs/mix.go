// Goroutines, maps, strings and garbage. The argument scales the work.
package main

import (
	"fmt"
	"os"
	"sort"
	"strconv"
)

func work(seed, rounds int, results chan int) {
	counts := map[string]int{}
	for i := 0; i < rounds; i++ {
		seed = (seed*1103515245 + 12345) % (1 << 31)
		counts[fmt.Sprintf("key%d", seed%5000)]++
	}
	var keys []string
	for key := range counts {
		keys = append(keys, key)
	}
	sort.Strings(keys)
	results <- counts[keys[len(keys)/2]] + len(keys)
}

func main() {
	scale, _ := strconv.ParseFloat(os.Args[1], 64)
	results, sum := make(chan int), 0
	for n := 0; n < 4; n++ {
		go work(n, int(5e6*scale), results)
	}
	for n := 0; n < 4; n++ {
		sum += <-results
	}
	fmt.Println(sum)
}
