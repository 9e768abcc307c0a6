agents:
  triage:
    model: ${MODEL:-demo/offline}
    system: You handle payments that went wrong.
    max_steps: 10
    permissions:
      tools: {allow: [lookup_order, refund]}
      skills: {allow: [triage]}
    approve: [{tool: refund, when: args.amount > 50, timeout: 24h}]

# Both are the shop's own NATS services. The order comes from the event, by way of the
# session's state, so the model can neither see nor refund any other.
tools:
  lookup_order:
    subject: shop.orders.get
    description: Gives the order's price and what the customer was charged, in dollars.
    bind: {order: state.order}
    idempotent: true
  refund:
    subject: shop.orders.refund
    description: Pays back what the customer was overcharged, in dollars.
    parameters: {type: object, properties: {amount: {type: number}}, required: [amount]}
    bind: {order: state.order}
    idempotent: true # because the service honours Idempotency-Key
