agents:
  support:
    model: ${MODEL:-demo/offline}
    system: You are the support desk of {{ caller.tenant }}. Look an order up before you answer about it.
    permissions:
      tools: {allow: [find_order, cancel_order, refund]}
    approve:
      - {tool: cancel_order, self: true} # the customer confirms it
      - refund                           # one of the shop's approvers must
quotas:
  - {per: user, period: day, runs: 50}            # no customer can run up a shop's bill
  - {per: tenant, period: month, tokens: 5000000}
