# The command's archives. Run it through make dist, which writes the completion scripts and sets the DIST_ variables.
version: 2
project_name: segalloc
dist: build/goreleaser

builds:
  - main: ./cmd/segalloc
    targets: [darwin_amd64_v1, darwin_arm64_v8.0, linux_amd64_v1, linux_arm64_v8.0]
    flags: [-trimpath, -buildvcs=auto]
    ldflags: [-s -w]
    mod_timestamp: "{{ .Env.DIST_UNIX_TIME }}"
    env:
      - GOWORK=off
      # NVML needs cgo and Linux, and this machine's C compiler builds only for this machine.
      - CGO_ENABLED={{ if and .Env.DIST_CGO (eq .Os "linux") (eq .Os .Runtime.Goos) (eq .Arch .Runtime.Goarch) }}1{{ else }}0{{ end }}

archives:
  - name_template: &name segalloc-{{ .Env.DIST_VERSION }}-{{ .Os }}-{{ .Arch }}
    wrap_in_directory: *name
    # No file takes its owner, mode or time from this machine, so that one commit gives the same bytes anywhere.
    builds_info: { owner: root, group: root, mode: 0755 }
    files:
      - { src: README.md, info: &text { owner: root, group: root, mode: 0644, mtime: "{{ .Env.DIST_TIME }}" } }
      - { src: "LICEN[CS]E*", info: *text }
      - { src: CHANGELOG.md, info: *text }
      - { src: CONTRIBUTING.md, info: *text }
      - { src: SECURITY.md, info: *text }
      - { src: docs/*.md, info: *text }
      - { src: docs/images/*, info: *text }
      - { src: contrib/*/README.md, info: *text }
      - { src: build/completions/*, dst: completions, info: *text }

checksum:
  name_template: SHA256SUMS
