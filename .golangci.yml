version: "2"
run:
  build-tags: [host, emulate]
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, misspell, nolintlint, revive, unconvert, usestdlibvars]
  settings:
    misspell:
      mode: restricted
    revive:
      rules:
        - name: exported
        - name: package-comments
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,testing.TB"}]
        - name: error-return
        - name: error-strings
        - name: indent-error-flow
        - name: receiver-naming
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
