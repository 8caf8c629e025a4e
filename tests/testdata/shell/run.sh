# Makes some files, and runs each argument among them. It prints the output and the
# status of each, with a NUL after both.
set -e
export LC_ALL=C TZ=UTC
umask 022
mkdir -p /tmp/shell/src/lib /tmp/shell/src/empty
cd /tmp/shell

printf '%s\n' pear apple fig apple Banana cherry apple fig >fruit
printf '%s\n' 10 9 100 -3 42 9 >numbers
printf '%s\n' name,team,score ann,red,31 bob,blue,7 cy,red,120 di,green,58 >scores.csv
printf '%s\n' '10.0.0.1 GET /index 200 512' '10.0.0.2 POST /login 403 64' '10.0.0.1 GET /img 200 2048' \
	'10.0.0.3 GET /old 404 0' '10.0.0.1 PUT /index 500 17' >access.log
printf '%s\n' one two three four five >old
printf '%s\n' one 2 three four five six >new
printf 'import os\n\n# TODO: name it\ndef main():\n\treturn 1\n' >src/main.py
printf 'def helper():\n\tpass  # todo\n' >src/lib/util.py
printf 'Read me.\n' >'src/read me.txt'
ln -s src/main.py link
set +e

for line; do
	(eval "$line") 2>&1 </dev/null
	printf '\0%d\0' $?
done
