// Prints what a process was started with. It is static, so an image needs nothing else.
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
	struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
	struct __user_cap_data_struct caps[2];
	char folder[4096];
	const char *greeting = getenv("GREETING");
	if (syscall(SYS_capget, &header, caps) != 0 || !getcwd(folder, sizeof folder))
		return 1;
	printf("uid=%d euid=%d gid=%d caps=%x folder=%s greeting=%s args=", getuid(), geteuid(), getgid(),
	       caps[0].effective, folder, greeting ? greeting : "");
	for (int i = 1; i < argc; i++)
		printf("[%s]", argv[i]);
	puts("");
	return 0;
}
