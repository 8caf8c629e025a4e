// Prints the sum of its arguments.
int atoi(const char *);
int printf(const char *, ...);

int main(int argc, char **argv) {
	int sum = 0;
	while (--argc > 0)
		sum += atoi(argv[argc]);
	printf("%d\n", sum);
	return 0;
}
