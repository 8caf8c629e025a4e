// Command bulkhead runs untrusted code in microVMs.
package main

import "github.com/bulkhead-vm/bulkhead/cmd/internal/cli"

func main() { cli.Main() }
