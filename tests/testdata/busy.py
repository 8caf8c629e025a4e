"""Writes to memory, a disk and the network without rest, and says on request whether all is as written."""
import mmap, os, socket, zlib

PAGE, SLOTS, BLOCK = 4096, 1024, 32 << 10


def pattern(n, size):
    return n.to_bytes(4, "little") * (size // 4)


heap, fetched = mmap.mmap(-1, SLOTS * PAGE), mmap.mmap(-1, 32 * BLOCK)
outgoing = mmap.mmap(-1, BLOCK)
disk = os.open("/blocks", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
in_heap, on_disk, peer, echoed = [0] * SLOTS, {}, None, 0


def step(n):
    global peer, echoed
    for slot in range(n % 16, SLOTS, 16):
        heap[slot * PAGE : (slot + 1) * PAGE], in_heap[slot] = pattern(n, PAGE), n
    outgoing[:], on_disk[n % 32] = pattern(n, BLOCK), n
    os.pwrite(disk, outgoing, n % 32 * BLOCK)
    # Only the device writes to these pages.
    os.preadv(disk, [memoryview(fetched)[n % 32 * BLOCK :][:BLOCK]], n % 32 * BLOCK)
    try:
        peer = peer or socket.create_connection(("echo.example.com", 7007))
        peer.sendall(outgoing)
        answer = peer.recv(BLOCK, socket.MSG_WAITALL)
    except ConnectionError:
        answer = b""
    assert pattern(n, BLOCK).startswith(answer), "the network changed the bytes"
    if len(answer) == BLOCK:
        echoed += 1
    else:  # a copy has lost its parent's connection
        peer = None


def checksums():
    blocks = b"".join(pattern(on_disk[i], BLOCK) for i in range(32))
    stored = mmap.mmap(-1, 32 * BLOCK)
    os.preadv(disk, [stored], 0)
    want = [b"".join(pattern(n, PAGE) for n in in_heap), blocks, blocks]
    return "\n".join(" ".join(str(zlib.crc32(x)) for x in side) for side in (want, [heap, fetched, stored]))


n = 0
try:
    while True:
        n += 1
        step(n)
        if n > 32 and os.path.exists("/dev/shm/ask"):
            os.remove("/dev/shm/ask")
            sums, goal = checksums(), echoed + 2
            while echoed < goal:
                n += 1
                step(n)
            with open("/dev/shm/answer", "w") as out:
                out.write(sums)
except Exception as error:
    with open("/dev/shm/answer", "w") as out:
        out.write(repr(error))
