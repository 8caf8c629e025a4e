// Command mkdir makes folders. u-root's exits with 0 when it fails.
package main

import (
	"flag"
	"fmt"
	"os"
	"strconv"
	"syscall"
)

func main() {
	parents := flag.Bool("p", false, "make parents too, and accept a folder that exists")
	modeText := flag.String("m", "", "the mode, in octal")
	flag.Parse()
	mode, err := strconv.ParseUint(*modeText, 8, 12)
	if flag.NArg() == 0 || *modeText != "" && err != nil {
		fmt.Fprintln(os.Stderr, "usage: mkdir [-p] [-m OCTAL] DIR...")
		os.Exit(2)
	}
	mkdir, status := os.Mkdir, 0
	if *parents {
		mkdir = os.MkdirAll
	}
	for _, dir := range flag.Args() {
		_, absent := os.Lstat(dir)
		err := mkdir(dir, 0o777)
		if err == nil && absent != nil && *modeText != "" {
			err = os.NewSyscallError("chmod "+dir, syscall.Chmod(dir, uint32(mode)))
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			status = 1
		}
	}
	os.Exit(status)
}
