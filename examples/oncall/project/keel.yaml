agents:
  oncall:
    model: ${MODEL:-demo/offline}
    system: You are on call for a shop's services.
    max_steps: 10
    permissions:
      tools: {allow: [diagnose, roll_back]}
      skills: {allow: [incident]}
    approve: [roll_back]

# Alertmanager gets in with this secret, which opens nothing else.
webhooks:
  alerts: {subject: alerts.fired, scheme: bearer, secret: "${ALERTS_SECRET}"}

# The service comes from the alerts, by way of the session's state, so the model can touch no other.
tools:
  diagnose:
    http: {method: POST, url: "${PLATFORM_URL}/diagnose"}
    description: Profiles the service, and says what is wrong with it. It can take an hour.
    bind: {service: state.service}
    async: true
    timeout: 2h
  roll_back:
    http: {method: POST, url: "${PLATFORM_URL}/roll-back"}
    description: Puts an earlier release of the service back.
    parameters: {type: object, properties: {release: {type: string}}, required: [release]}
    bind: {service: state.service}

notify:
  approvals:
    url: ${PLATFORM_URL}/chat
    secret: ${CHAT_SECRET}
    on: [approval.requested]
    body: {text: "{{ event.session }}: may I {{ data.name }} {{ data.arguments }}?", link: "{{ link }}", approval: true}
  verdicts: # The skill's trigger names this one.
    url: ${PLATFORM_URL}/chat
    secret: ${CHAT_SECRET}
    body: {text: "{{ event.session }} {{ data.status }}: {{ data.output }}", link: "{{ link }}"}
