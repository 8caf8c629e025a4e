// Drives a daemon with E2B's JavaScript SDK, which is set up by the environment alone.
// The daemon allows example.com and all below it, and its default template is Debian.
const assert = require('node:assert/strict')
const { randomBytes } = require('node:crypto')
const { after, before, test } = require('node:test')
const { setTimeout: delay } = require('node:timers/promises')
const e2b = require('e2b')

const { Sandbox } = e2b
const patience = 300_000
const slow = { timeoutMs: patience, requestTimeoutMs: patience }

const create = (template, options) => Sandbox.create(template, { timeoutMs: 3_600_000, requestTimeoutMs: patience, ...options })
const run = (box, script, options) => box.commands.run(script, { ...slow, ...options })
const listed = async (query) => (await Sandbox.list({ query }).nextItems()).map((info) => info.sandboxId)

async function small(t, options, template = 'small') {
  const made = await create(template, options)
  t.after(() => made.kill())
  return made
}

async function until(condition) {
  for (const deadline = Date.now() + patience; !(await condition()); await delay(200)) {
    assert(Date.now() < deadline, 'it never happened')
  }
}

let box
before(async () => {
  box = await create('base', { metadata: { 'odd &=%': 'a b+ü%41' }, envs: { GREETING: 'hello' } })
})
after(() => box.kill())

test('info and connect', async () => {
  const info = await box.getInfo()
  assert.deepEqual([info.state, info.templateId, info.memoryMB], ['running', 'base', 256])
  assert(await box.isRunning())
  const again = await Sandbox.connect(box.sandboxId)
  assert.equal((await run(again, 'echo $GREETING')).stdout, 'hello\n')
  await assert.rejects(Sandbox.connect('absent'), e2b.SandboxNotFoundError)
  await assert.rejects(Sandbox.list({ apiKey: 'e2b_00' }).nextItems(), e2b.AuthenticationError)
})

test('list, pages and kill', async (t) => {
  const metadata = { page: 'yes' }
  const [first, second] = [await small(t, { metadata }), await small(t, { metadata })]
  const pages = Sandbox.list({ query: { metadata }, limit: 1 })
  assert.equal((await pages.nextItems())[0].sandboxId, second.sandboxId)
  assert.equal((await pages.nextItems())[0].sandboxId, first.sandboxId)
  assert(!pages.hasNext)
  assert.deepEqual(await listed({ metadata: { 'odd &=%': 'a b+ü%41' } }), [box.sandboxId])
  assert.deepEqual([await Sandbox.kill(first.sandboxId), await Sandbox.kill(first.sandboxId)], [true, false])
  assert(!(await first.isRunning()))
  await assert.rejects(run(first, 'true'))
})

test('timeouts', async (t) => {
  const doomed = await small(t)
  await doomed.setTimeout(1000)
  await until(async () => !(await listed()).includes(doomed.sandboxId))
})

test('pause, fork and snapshot', async (t) => {
  const parent = await small(t)
  await parent.files.write('/tmp/mark', 'before')
  assert.deepEqual([await parent.pause(), await parent.pause()], [true, false])
  assert.deepEqual(await listed({ state: ['paused'] }), [parent.sandboxId])
  await parent.connect()
  const [fork] = await parent.fork()
  t.after(() => fork.kill())
  assert.equal((await run(fork, 'cat /tmp/mark; echo changed >/tmp/mark')).stdout, 'before')

  const { snapshotId } = await parent.createSnapshot()
  assert.deepEqual((await parent.listSnapshots().nextItems()).map((s) => s.snapshotId), [snapshotId])
  assert.equal(await (await small(t, {}, snapshotId)).files.read('/tmp/mark'), 'before')
  assert.deepEqual([await Sandbox.deleteSnapshot(snapshotId), await Sandbox.deleteSnapshot(snapshotId)], [true, false])
})

test('network', async () => {
  await box.updateNetwork({ allowOut: ['b.example.com'], denyOut: [e2b.ALL_TRAFFIC] })
  const { stdout } = await run(box, 'for n in a b; do getent ahostsv4 $n.example.com >/dev/null && echo $n; done')
  assert.equal(stdout, 'b\n')
  await assert.rejects(box.updateNetwork({ allowOut: ['example.org'] }), /beyond what the operator allows/)
})

test('metrics', async () => {
  const last = (await box.getMetrics()).at(-1)
  assert(last.memUsed > 0 && last.memUsed < last.memTotal && last.diskUsed < last.diskTotal)
})

test('commands', async () => {
  const result = await run(box, 'echo $A; pwd; id -un >&2', { envs: { A: 'ü' }, cwd: '/tmp', user: 'nobody' })
  assert.deepEqual([result.stdout, result.stderr], ['ü\n/tmp\n', 'nobody\n'])
  await assert.rejects(run(box, 'exit 3'), { exitCode: 3 })
  await assert.rejects(run(box, 'sleep 1000', { timeoutMs: 2000 }), e2b.TimeoutError)
})

test('background commands', async () => {
  const first = await run(box, 'cat', { background: true, stdin: true })
  const second = await box.commands.connect(first.pid, slow)
  assert((await box.commands.list()).some((p) => p.pid === first.pid))
  await box.commands.sendStdin(first.pid, 'typed')
  await box.commands.closeStdin(first.pid)
  assert.deepEqual([(await first.wait()).stdout, (await second.wait()).stdout], ['typed', 'typed'])

  const sleeper = await run(box, 'sleep 1000', { background: true })
  assert(await sleeper.kill())
  await assert.rejects(sleeper.wait(), e2b.CommandExitError)
  assert(!(await sleeper.kill()))
})

test('terminal', async () => {
  const seen = []
  const terminal = await box.pty.create({ rows: 24, cols: 80, onData: (data) => seen.push(data), ...slow })
  await box.pty.resize(terminal.pid, { rows: 30, cols: 100 })
  await box.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(Buffer.concat(seen).toString(), /30 100\r\n/)
})

test('files', async () => {
  const { files } = box
  const data = randomBytes(200_000)
  assert.equal((await files.write('work/a b/ü.txt', 'text')).path, '/home/user/work/a b/ü.txt')
  await files.rename('work', '/work')
  await files.write('/work/bytes', new Blob([data]), { gzip: true })
  await files.write([{ path: '/work/d/1', data: '1' }, { path: '/work/d/2', data: '' }], { user: 'nobody' })
  assert.deepEqual([await files.read('/work/a b/ü.txt'), await files.read('/work/d/2')], ['text', ''])
  assert(data.equals(await files.read('/work/bytes', { format: 'bytes' })))
  assert.deepEqual((await files.list('/work/d')).map((e) => [e.name, e.size, e.owner]), [['1', 1, 'nobody'], ['2', 0, 'nobody']])
  assert.deepEqual([await files.makeDir('/work/x/y'), await files.makeDir('/work/x/y')], [true, false])
  assert.equal((await files.rename('/work/d', '/work/e')).type, 'dir')
  await files.write('/work/e/1', '', { metadata: { stage: 'new' } })
  assert.deepEqual((await files.getInfo('/work/e/1')).metadata, { stage: 'new' })
  await files.remove('/work/e')
  assert(!(await files.exists('/work/e')))
  await assert.rejects(files.read('/work/e/1'), e2b.FileNotFoundError)
  assert.equal(await (await fetch(await box.downloadUrl('/work/a b/ü.txt'))).text(), 'text')
})

test('watch', async () => {
  await box.files.makeDir('/watched')
  const seen = []
  const watch = await box.files.watchDir('/watched', (event) => seen.push([event.name, event.type]), slow)
  await box.files.makeDir('/watched/new')
  await box.files.remove('/watched/new')
  await until(() => seen.some(([, type]) => type === 'remove'))
  assert.deepEqual([seen[0], seen.at(-1)], [['new', 'create'], ['new', 'remove']])
  await watch.stop()
})

test('unsupported options are refused by name', async () => {
  await assert.rejects(create('small', { network: { httpsPorts: [8443] } }), /"httpsPorts" is not supported/)
})
