// Drives the code interpreter with E2B's JavaScript package, which is set up by the environment alone.
const assert = require('node:assert/strict')
const { after, before, test } = require('node:test')
const { Sandbox, NotFoundError, TimeoutError } = require('@e2b/code-interpreter')

const patience = 600_000
let box
before(async () => {
  box = await Sandbox.create({ timeoutMs: 3_600_000, requestTimeoutMs: patience })
})
after(() => box.kill())
const run = (code, options) => box.runCode(code, { timeoutMs: patience, ...options })

test('output, a result and an error', async () => {
  const lines = []
  const execution = await run('import os; print(os.environ["WHO"]); 1 + 1', { envs: { WHO: 'é' }, onStdout: (out) => lines.push(out.line) })
  assert.equal(lines.join(''), 'é\n')
  assert.equal(execution.text, '2')
  assert.equal((await run('missing')).error.name, 'NameError')
})

test('a table and its plot', async () => {
  const { results } = await run('import pandas; table = pandas.DataFrame({"v": [3, 4]}, ["a", "b"]); table.plot.bar(); table')
  assert.deepEqual(results[0].data, { v: [3, 4] })
  assert.equal(Buffer.from(results[1].png, 'base64').toString('latin1', 1, 4), 'PNG')
  assert.deepEqual(results[1].chart.elements, [{ label: 'a', group: 'v', value: 3 }, { label: 'b', group: 'v', value: 4 }])
})

test('a timeout interrupts', async () => {
  await assert.rejects(run('import time; time.sleep(10000)', { timeoutMs: 300 }), TimeoutError)
  assert.equal((await run('3')).text, '3')
})

test('contexts', async () => {
  const context = await box.createCodeContext({ cwd: '/usr' })
  assert((await box.listCodeContexts()).some(({ id }) => id === context.id))
  assert.equal((await run('import os; os.getcwd()', { context })).text, '/usr')
  await box.removeCodeContext(context)
  await assert.rejects(box.restartCodeContext(context), NotFoundError)
})
