// Command whoami prints the effective user's name.
package main

import (
	"fmt"
	"os"
	"os/user"
	"strconv"
)

func main() {
	u, err := user.LookupId(strconv.Itoa(os.Geteuid()))
	if err != nil {
		fmt.Fprintln(os.Stderr, "whoami:", err)
		os.Exit(1)
	}
	fmt.Println(u.Username)
}
