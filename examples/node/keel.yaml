agents:
  support:
    model: ${MODEL:-offline/scripted}
    system: You answer questions about orders, in one sentence.
    permissions:
      tools: {allow: [lookup_order]}

tools:
  lookup_order:
    subject: shop.orders.get # tool.js answers here
    description: Finds an order.
    parameters: {type: object, properties: {id: {type: string}}, required: [id]}
    idempotent: true
