webhooks:
  github: {subject: github.events, scheme: github, secret: "${HOOK_SECRET}"}

agents:
  reviewer:
    model: ${MODEL:-demo/offline}
    system: You review pull requests.
    workspace: ./work/{{ session }} # a folder for each pull request
    max_steps: 20
    exec: {env: [ORIGIN], read: ["${ORIGIN}"]} # the sandbox has no network, and may read the repository
    permissions:
      tools: {allow: [exec, exec_async, task_output, read_file]}
      skills: {allow: [review]}
      subagents: {allow: [security]}
    auto_approve: [exec, exec_async]

  # It has no permissions, so it sees only the task that it is given.
  security:
    description: Looks for security risks in a diff. Give it the whole diff as its task.
    model: ${MODEL:-demo/offline}
    system: Name each added line of this diff that is a security risk. If there is none, answer "No risks."
