//go:build host

package tests

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// program32 calls the stat of 32-bit programs without large files on path, and exits with its errno.
func program32(t *testing.T, path string) []byte {
	const base, headers = 0x8048000, 52 + 32
	code := []byte{
		0xb8, 106, 0, 0, 0, // mov $SYS_stat, %eax
		0xbb, 0, 0, 0, 0, // mov $path, %ebx
		0x8d, 0x4c, 0x24, 0x80, // lea -128(%esp), %ecx
		0xcd, 0x80, // int $0x80
		0xf7, 0xd8, 0x89, 0xc3, // neg %eax; mov %eax, %ebx
		0xb8, 1, 0, 0, 0, 0xcd, 0x80, // exit
	}
	binary.LittleEndian.PutUint32(code[6:], uint32(base+headers+len(code)))
	code = append(code, path+"\x00"...)
	var file bytes.Buffer
	size := uint32(headers + len(code))
	for _, part := range []any{
		elf.Header32{
			Ident: [16]byte{0x7f, 'E', 'L', 'F', 1, 1, 1}, Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_386), Version: 1,
			Entry: base + headers, Phoff: 52, Ehsize: 52, Phentsize: 32, Phnum: 1,
		},
		elf.Prog32{Type: uint32(elf.PT_LOAD), Vaddr: base, Filesz: size, Memsz: size, Flags: uint32(elf.PF_R | elf.PF_X), Align: 4096},
		code,
	} {
		require.NoError(t, binary.Write(&file, binary.LittleEndian, part))
	}
	return file.Bytes()
}

func TestKernelOffersWhatADistributionsDoes(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), debian())

	t.Run("system calls", func(t *testing.T) {
		// A call that was configured out is a weak symbol.
		absent := sh(t, box, `grep -F ' W __x64_sys_' /proc/kallsyms | cut -d_ -f5-`)
		assert.ElementsMatch(t, []string{
			// A guest has no modules, swap or quotas, and boots no other kernel.
			"init_module", "finit_module", "delete_module", "swapon", "swapoff", "quotactl", "quotactl_fd", "kexec_load", "kexec_file_load",
			// Nor has it probes or shadow stacks.
			"uretprobe", "map_shadow_stack",
			// These are of other processors, or of old C libraries.
			"io_pgetevents_time32", "ppoll_time32", "pselect6_time32", "ipc", "old_msgctl", "old_semctl", "old_shmctl", "pciconfig_iobase",
			"pciconfig_read", "pciconfig_write", "rtas", "s390_ipc", "s390_pci_mmio_read", "s390_pci_mmio_write", "spu_create", "spu_run",
			"subpage_prot", "sgetmask", "ssetmask", "uselib", "vm86", "vm86old",
		}, strings.Fields(absent))
	})

	t.Run("io_uring and Landlock", func(t *testing.T) {
		require.Equal(t, "ring\ndenied", output(t, box, "perl", "-e", `
			$parameters = "\0" x 120;
			print "ring\n" if syscall(425, 8, $parameters) > 0;
			$reading = pack "Q", 4;
			$rules = syscall(444, $reading, 8, 0);
			syscall(446, $rules, 0) == 0 or die $!;
			print "denied" if !open(F, "/etc/passwd") && $! == 13;`))
	})

	t.Run("32-bit programs, on the root's files and on new ones", func(t *testing.T) {
		for path, errno := range map[string]string{"/bin/ls": "0", "/usr/lib": "0", "/tmp/stat32": "0", "/missing": "2"} {
			require.NoError(t, box.FS().WriteFile("tmp/stat32", bytes.NewReader(program32(t, path)), 0o755))
			assert.Equal(t, errno, sh(t, box, "/tmp/stat32; echo $?"), path)
		}
	})

	t.Run("binfmt_misc", func(t *testing.T) {
		require.Equal(t, "interpreted", sh(t, box, `set -e; echo :demo:E::demo::/bin/cat: >/proc/sys/fs/binfmt_misc/register
			echo interpreted >/tmp/a.demo; chmod +x /tmp/a.demo; /tmp/a.demo`))
	})

	t.Run("links and queues", func(t *testing.T) {
		require.Equal(t, "b0 d0 i0 lo v0 x0", sh(t, box, `set -e
			printf 'link add %s\n' 'b0 type bridge' 'd0 type dummy' 'v0 link d0 type vlan id 5' 'i0 link v0 type ipvlan' 'x0 type vxlan id 5 dstport 4789' | ip -batch -
			tc qdisc add dev d0 root netem delay 1ms; cd /sys/class/net; echo *`))
	})

	t.Run("cgroups", func(t *testing.T) {
		// A program finds its own limits by joining these two.
		require.Equal(t, "found\n/ /sys/fs/cgroup", sh(t, box, `set -e; IFS=: read -r _ _ own </proc/self/cgroup
			grep -qx $$ /sys/fs/cgroup$own/cgroup.procs && echo found; grep cgroup2 /proc/self/mountinfo | cut -d' ' -f4,5`))
	})

	t.Run("devices for everyone", func(t *testing.T) {
		require.Equal(t, "666\n666", output(t, box, "stat", "-c%a", "/dev/fuse", "/dev/net/tun"))
	})
}
