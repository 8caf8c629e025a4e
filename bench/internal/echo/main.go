// Command echo prints its arguments. Linked with -E main.start it never starts
// the Go runtime, so it costs a guest what a small static C program would.
package main

// start is the entry point, in assembly.
func start()

func main() { start() }
