package jailer

import "golang.org/x/sys/unix"

const (
	auditArch  = unix.AUDIT_ARCH_X86_64
	elfMachine = unix.EM_X86_64

	// The x32 ABI shares that architecture, and numbers its calls from
	// __X32_SYSCALL_BIT of asm/unistd.h. No rule may name one, so none matches.
	firstForeignCall = 0x40000000
)
