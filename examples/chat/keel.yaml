agents:
  shop:
    model: ${MODEL:-demo/offline}
    system: You sell hammocks, in red or blue. Ask which colour before you order one.
    permissions:
      tools: {allow: [order_hammock, ask_user]}
    approve:
      - {tool: order_hammock, self: true} # the visitor confirms it
quotas:
  - {per: agent, period: day, runs: 1000} # visitors are anonymous, so a quota for each user would limit nothing
