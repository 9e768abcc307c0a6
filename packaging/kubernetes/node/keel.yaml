# Replace this with your own. It needs no key, so that the first start works.
agents:
  default:
    # The config's own folder is read-only.
    workspace: /var/lib/keel/workspace
    permissions: {tools: {allow: [read_file, write_file]}}
