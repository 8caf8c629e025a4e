// Command sha256sum prints the SHA-256 of files, or of standard input.
package main

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"io"
	"os"
)

func main() {
	flag.Parse()
	names, status := flag.Args(), 0
	if len(names) == 0 {
		names = []string{"-"}
	}
	for _, name := range names {
		if err := printSum(name); err != nil {
			fmt.Fprintln(os.Stderr, "sha256sum:", err)
			status = 1
		}
	}
	os.Exit(status)
}

func printSum(name string) (err error) {
	f := os.Stdin
	if name != "-" {
		if f, err = os.Open(name); err != nil {
			return err
		}
		defer f.Close()
	}
	hash := sha256.New()
	if _, err := io.Copy(hash, f); err != nil {
		return err
	}
	_, err = fmt.Printf("%x  %s\n", hash.Sum(nil), name)
	return err
}
