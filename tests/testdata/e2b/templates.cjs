// Builds templates with E2B's JavaScript SDK and its command, on the built-in root.
const assert = require('node:assert/strict')
const { execFileSync } = require('node:child_process')
const fs = require('node:fs')
const os = require('node:os')
const path = require('node:path')
const { Sandbox, Template, waitForFile } = require('e2b')

async function outputOf(template, command) {
  const box = await Sandbox.create(template)
  try {
    return (await box.commands.run(command)).stdout
  } finally {
    await box.kill()
  }
}

async function main() {
  const context = fs.mkdtempSync(path.join(os.tmpdir(), 'context'))
  fs.writeFileSync(path.join(context, 'page.txt'), 'first\n')
  const lines = []
  const recipe = Template({ fileContextPath: context })
    .fromTemplate('base')
    .setWorkdir('/srv/app')
    .copy('page.txt', '.', { mode: 0o600 })
    .runCmd('cat page.txt')
    .setStartCmd('touch started; exec sleep 1000', waitForFile('started'))
  const info = await Template.build(recipe, 'web', { cpuCount: 1, memoryMB: 128, tags: ['v1', 'default'], onBuildLogs: (entry) => lines.push(entry.message) })
  assert.ok(lines.includes('first'), lines.join('\n'))
  assert.equal((await Template.assignTags('web:v1', 'stable')).buildId, info.buildId)
  await Template.removeTags('web', 'v1')
  assert.deepEqual((await Template.getTags('web')).map((t) => t.tag), ['default', 'stable'])
  assert.equal(await outputOf('web:stable', 'pwd; ls; stat -c "%U %a" page.txt'), '/srv/app\npage.txt\nstarted\nuser 600\n')

  const command = path.join(process.env.NODE_PATH, '.bin/e2b')
  const e2b = (...args) => execFileSync(process.execPath, [command, 'template', ...args], { cwd: context, encoding: 'utf8', stdio: ['ignore', 'pipe', 'inherit'] })
  fs.writeFileSync(path.join(context, 'Dockerfile'), 'FROM e2bdev/base\r\nRUN id -un >/builder\r\n')
  assert.match(e2b('create', 'from-file', '--cpu-count', '1', '--memory-mb', '128'), /RUN id -un/)
  assert.equal(await outputOf('from-file', 'cat /builder; id -un'), 'root\nuser\n')
  assert.match(e2b('list'), /from-file[^]*web/)
  e2b('delete', 'from-file', '--yes')
  assert.equal(await Template.exists('from-file'), false)
}

main().catch((error) => {
  console.error(error)
  process.exit(1)
})
