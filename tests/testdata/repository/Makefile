out/sum: sum.c
	mkdir -p out
	$(CC) -o $@ $<

test: out/sum
	python3 -IS test_sum.py >out/report.txt
