openapi: 3.1.0
info:
  title: Keel
  version: 0.1.0
  description: >-
    Send prompts to agents, and follow, control and fork their runs. Every error is application/problem+json.
    The runtime's token, a key or an identity provider's JWT is needed as a bearer token, unless an operation says otherwise.
    A key or a JWT has a role and may have a tenant, which docs/callers.md describes: what the role does not allow gets 403,
    and another's run or session gets 404 and is in no list or stream. A key for users names its user in the header Keel-User.
    Readers must tolerate fields, event types and statuses that they do not know.

    A query parameter that an operation does not take, or that is repeated, gets 400. A body may have 8 MiB. A client has 10 s to send
    its headers and a minute for the whole request, and Keel gives up on an answer after 30 s unless it streams or waits for a run.
    A stopping runtime serves until its tools have finished. It then closes the streams, and gives other requests 2 s.

    Only an operator may send a Keel- header with a prompt, other than Keel-User and Keel-Prompt-Id, and a user's prompt id cannot begin with
    fork: or retry:. The role user sees some events only in part, and others not at all, so its sequences have gaps. It cannot filter runs
    by skill or model, and its searches skip errors. A stream ends within 2 s of its key's or JWT's end, and a JWT's also when auth.oidc changes.

    With --open and no credential, the Host must be localhost or a loopback address, and another origin's page gets 403.
    An entry of --http-origins must match in scheme, name and port. Its only pattern is *, which --open refuses.
security: [{}, {token: []}]

# The standard protocols have specifications of their own, so their routes are not under paths. docs/http.md introduces them.
tags:
  - name: Standard protocols
    description: |
      - Errors have the protocol's own shape. A stream always ends with the protocol's last event, or with an error.
      - An answer to a call that already has one is ignored.
      - A new prompt cancels its session's run if that waits only for the client's own tools.
  - name: Chat Completions
    description: |
      POST /v1/chat/completions and GET /v1/models.

      - metadata becomes the run's labels. Any tool_choice but none is ignored. A request with Keel-Task has the label task.
      - Without Keel-History, a lone message in a session is taken as new, unless it repeats the session's only message, or comes from an Open WebUI or LibreChat that has asked for a title or the like in that session within a day.
      - In a stream, reasoning_content also names the agent's own calls, and has a link to the console for an approval.
      - Without a session, a question is also a call of the function ask_user, whose result answers it.
      - A stream sends a structured answer in one piece, once it is valid.
      - A run that fails, is cancelled or reaches a limit gives an error, whose code says which. The model's output limit gives the finish_reason length.
      - If the model is called again in mid-answer, a stream ends with the error answer_restarted. GET /v1/responses/RUN then has the answer.
      - The SDKs' own retries send no id. So a request with x-stainless-retry-count above 0 gets the run of the caller's latest request with the
        same body and headers, for at most a day, and until 15 minutes after that run has ended. For the same reason, hanging up does not cancel
        the run of such an SDK before the answer has begun. Send an Idempotency-Key if identical requests may be under way at once.
  - name: Responses
    description: |
      POST /v1/responses, GET /v1/responses/{id}, POST /v1/responses/{id}/cancel and POST /v1/conversations.

      - Every response is stored. Ignored settings and repeats are as in Chat Completions.
      - A previous_response_id that names an older response branches the session.
      - An mcp_call item appears once its call has returned.
      - If only an approver may decide an mcp_approval_request, a user gets 403 until one has, and then the rest of the run.
      - GET with stream=true and starting_after resumes a stream for as long as the run is kept. Sequence numbers have gaps.
        After the error answer_restarted, get or stream the response again from its start.
      - Any run's id also serves as a response's id, and shows the whole run up to its present pause.
      - GET repeats the instructions, tools, text and previous_response_id of the request that began the run. A user is shown only the last of those.
      - Deleting a response, listing its input, and reading or changing a conversation are not served. Use the routes for sessions.
  - name: MCP
    description: |
      /mcp.

      - A result's text is the answer. Its structured content has run, session, status, output, result and usage. A run that failed has isError.
      - files is a list of {name, url}. keel_result takes run and optionally wait, and never cancels. keel_answer takes id, and answer or error.
        keel_cancel takes run.
      - Progress notifications carry the run as it streams. Their _meta has keel/run, and keel/kind: run, text, reasoning, tool or void.
      - A client with the extension io.modelcontextprotocol/tasks gets a task at once, whose id is the run's.
      - Before 2026-07-28, a run has the label mcp_request, by which any process finds it for a cancel.
      - In a host with no elicitation, approve in the console or with kctl.
      - With auth.oidc, /.well-known/oauth-protected-resource/mcp sends hosts to that provider. They ask it for tokens for the URL of /mcp,
        so have it give those Keel's audience.
  - name: AI SDK
    description: |
      POST /v1/agents/{agent}/ui and GET /v1/agents/{agent}/ui/{chat}/stream.

      - The request's body may have client_tools and output_schema. A client tool is a tool-NAME part, and the input of ask_user has
        question, options and schema.
      - For the role user, the output of a dynamic-tool part is null. If its call is still under way when the page is asked something,
        its output is {"status": "running"} until the result comes.
      - If only someone else may approve a call, the stream stays open until they have.
      - An edit or a regenerate cancels the run under way, and a new message cancels a run that waits for the page.
        A page that sends a chat's id without its earlier messages starts that chat again.
      - GET replays the run under way, or answers 204. With run and a message's id in the query, it replays that run even if it has ended.
        A page should ask for this if its last message has the status running or waiting.
      - If the model is called again in mid-answer, version 7 drops the earlier text. Version 6 shows an error, and resumeStream() then gets the answer.
      - A user's message with the same id and content gets the same run. regenerate() with no messageId or Idempotency-Key rejoins the run
        for that message while it is under way, and otherwise starts another.
  - name: A2A
    description: |
      POST /a2a/{agent} and GET /a2a/{agent}/.well-known/agent-card.json.

      - The card needs no key, and says nothing about the agent. The extended card has its description.
      - messageId is the prompt's id. The request's metadata may have keel/output_schema and keel/client_tools.
      - A structured answer has a data part. An update of the artifact without append replaces it, as when text is withdrawn.
      - Reasoning and tool calls are status messages with the metadata keel/kind. An ended task has the metadata keel/usage.
      - The data part of a waiting call has id, kind, tool and arguments. Answer with id, and approved, output or error.
        Plain text answers a lone question, and never approves.
      - A disconnect cancels nothing. SubscribeToTask follows a task through its pauses. ListTasks gives up to 100 a page, newest first.

paths:
  /v1/agents:
    get:
      operationId: listAgents
      summary: The agents that live processes run
      responses:
        "200":
          description: The agents, by name.
          content:
            application/json:
              schema:
                type: object
                required: [agents]
                properties:
                  agents: {type: array, items: {$ref: "#/components/schemas/Agent"}}
        default: {$ref: "#/components/responses/Problem"}

  /v1/agents/{agent}/runs:
    parameters: [{$ref: "#/components/parameters/agent"}]
    post:
      operationId: prompt
      summary: Send a prompt
      description: A prompt that cannot run, such as one for an unknown agent, is stored too, and its run ends with the error.
      parameters:
        - {name: Idempotency-Key, in: header, schema: {type: string}, description: The prompt's id. A session runs each id once.}
        - {name: traceparent, in: header, schema: {type: string}, description: The W3C trace that the run joins.}
        - {name: wait, in: query, schema: {type: boolean}, description: "Answer when the run ends or waits, or after 10 minutes."}
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: "#/components/schemas/Prompt"}}
          application/cloudevents+json: {schema: {type: object}}
          text/plain: {schema: {type: string}}
      responses:
        "200":
          description: With wait, the run has ended. This is the data of its run.ended, whatever its status.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Ended"}}
        "202":
          description: It is stored, and the run will end whatever is killed.
          headers:
            Location: {schema: {type: string}, description: The run.}
          content:
            application/json: {schema: {$ref: "#/components/schemas/Started"}}
        "429": {$ref: "#/components/responses/Problem"}
        "400": {$ref: "#/components/responses/Problem"}
        "413": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/agents/{agent}/sessions:
    parameters: [{$ref: "#/components/parameters/agent"}]
    get:
      operationId: listSessions
      summary: An agent's sessions, the last to change first
      parameters:
        - {name: search, in: query, schema: {type: string}, description: "Only those whose name contains this, in any case."}
        - {name: tenant, in: query, schema: {type: string}}
        - {name: user, in: query, schema: {type: string}}
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200":
          description: A page of sessions.
          content:
            application/json:
              schema:
                type: object
                required: [sessions]
                properties:
                  sessions: {type: array, items: {$ref: "#/components/schemas/SessionInfo"}}
                  next: {$ref: "#/components/schemas/Cursor"}
        "400": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/agents/{agent}/sessions/{session}:
    parameters:
      - {$ref: "#/components/parameters/agent"}
      - {name: session, in: path, required: true, schema: {type: string}, description: "Any text, percent-encoded."}
      - name: name
        in: query
        schema: {type: string}
        description: Replaces the session in the path. Browsers cannot put the names "." and ".." in a path.
      - {name: tenant, in: query, schema: {type: string}, description: "The session's tenant. By default it is the caller's."}
      - name: user
        in: query
        schema: {type: string}
        description: The session's user, or empty for none. With neither this nor tenant, the session is the caller's own. An operator's key with no tenant falls back to the session that has no caller.
    get:
      operationId: getSession
      summary: A session's visible history and its active run
      responses:
        "200":
          description: The session.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Session"}}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}
    delete:
      operationId: deleteSession
      summary: Erase a session and its runs
      responses:
        "204": {description: It is erased.}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/users/{user}:
    delete:
      operationId: eraseUser
      summary: Erase all that came from a user
      description: It needs an operator, and another tenant's user is 404. Once begun, the erasure finishes even if the request is cut short.
      parameters:
        - {name: user, in: path, required: true, schema: {type: string}, description: "Any text, percent-encoded."}
        - {name: tenant, in: query, schema: {type: string}, description: "The user's tenant. By default it is the caller's."}
        - {name: dry_run, in: query, schema: {type: boolean}, description: Only count.}
      responses:
        "200":
          description: What was erased, and what is out of reach.
          content:
            application/json:
              schema:
                type: object
                required: [sessions, runs, notes, payloads, events, folders, wiped, out_of_reach]
                properties:
                  sessions: {type: integer}
                  runs: {type: integer}
                  notes: {type: integer}
                  payloads: {type: integer}
                  events: {type: integer}
                  folders: {type: integer}
                  wiped: {type: boolean, description: The embedded store's files were overwritten.}
                  out_of_reach: {type: array, items: {type: string}}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs:
    get:
      operationId: listRuns
      summary: Runs, newest first unless sorted
      parameters:
        - {name: agent, in: query, schema: {type: string}}
        - {name: session, in: query, schema: {type: array, items: {type: string}, maxItems: 100}, description: A session's exact name. Repeat it for any of several.}
        - {name: origin, in: query, schema: {type: string}, description: Only the forks and retries of this run.}
        - {name: trigger, in: query, schema: {type: string}, description: "Only the runs that this skill's trigger started, and their retries."}
        - {name: tenant, in: query, schema: {type: string, minLength: 1}, description: Only this tenant's.}
        - {name: user, in: query, schema: {type: string, minLength: 1}, description: Only this user's.}
        - {name: label, in: query, schema: {type: array, items: {type: string}}, description: "NAME=VALUE. Repeat it for more, of which a run must have all."}
        - name: status
          in: query
          schema: {type: array, items: {$ref: "#/components/schemas/Status"}}
          description: Any of these. Repeat the parameter, or put commas between them.
        - {name: since, in: query, schema: {type: string}, description: "2h, 7d, 2026-12-25, or RFC 3339."}
        - {name: until, in: query, schema: {type: string}, description: As since. A date includes its whole day.}
        - name: search
          in: query
          schema: {type: string, maxLength: 256}
          description: Words that must all be in a run's prompt, answers, error or tool calls. At most 256 bytes.
        - {name: skill, in: query, schema: {type: string}, description: Only runs that used this skill.}
        - {name: tool, in: query, schema: {type: string}, description: Only runs that called this tool.}
        - {name: model, in: query, schema: {type: string}, description: "Only runs that used this model, as provider/id or its id alone."}
        - name: score
          in: query
          schema: {type: array, items: {type: string}, maxItems: 16}
          description: Only runs with a score that meets each condition, such as helpful<1. A name alone matches any value.
        - name: sort
          in: query
          schema: {enum: [newest, cost, time], default: newest}
          description: cost puts the dearest first, and time the one that took longest.
        - {name: unknown, in: query, schema: {type: boolean}, description: Only runs with a tool call whose outcome is unknown.}
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200":
          description: A page of runs. Each input, and each error's message, is cut to 1,000 bytes.
          content:
            application/json:
              schema:
                type: object
                required: [runs]
                properties:
                  runs: {type: array, items: {$ref: "#/components/schemas/Run"}}
                  next: {$ref: "#/components/schemas/Cursor"}
        "400": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs/{run}:
    parameters: [{$ref: "#/components/parameters/run"}]
    get:
      operationId: getRun
      summary: Where a run stands
      responses:
        "200":
          description: The run.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Run"}}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs/{run}/events:
    parameters: [{$ref: "#/components/parameters/run"}]
    get:
      operationId: followRun
      summary: A run's events from its start, as they happen
      description: >-
        Server-sent events. A message's data is one CloudEvent, and its id is that event's sequence. It has no event field.
        The stream closes after run.ended. If it closes sooner, ask again with Last-Event-ID. Chunks that have expired, or that an llm.retry
        has withdrawn, are left out. A comment is sent every 15 s, and a reader that spends a minute on one message is dropped.
      parameters:
        - {$ref: "#/components/parameters/types"}
        - {name: Last-Event-ID, in: header, schema: {type: string}, description: Go on after this message.}
        - {name: after, in: query, schema: {type: string}, description: "The same, for a new EventSource. The header wins."}
      responses:
        "200": {$ref: "#/components/responses/Events"}
        "204": {description: "The run has ended, and nothing is left to send. This stops an EventSource."}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs/{run}/steps/{step}/request:
    parameters:
      - {$ref: "#/components/parameters/run"}
      - {name: step, in: path, required: true, schema: {type: integer, minimum: 1}}
    get:
      operationId: getRequest
      summary: What the model was sent in a step
      responses:
        "200":
          description: The request, as the provider was given it.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Request"}}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs/{run}/cancel:
    parameters: [{$ref: "#/components/parameters/run"}]
    post:
      operationId: cancel
      summary: Stop a run
      requestBody: {$ref: "#/components/requestBodies/Control"}
      responses:
        "200": {$ref: "#/components/responses/Stored"}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "409": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs/{run}/approve:
    parameters: [{$ref: "#/components/parameters/run"}]
    post:
      operationId: approve
      summary: Let a waiting call run
      requestBody: {$ref: "#/components/requestBodies/Control"}
      responses:
        "200": {$ref: "#/components/responses/Stored"}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "409": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs/{run}/deny:
    parameters: [{$ref: "#/components/parameters/run"}]
    post:
      operationId: deny
      summary: Refuse a waiting call
      requestBody: {$ref: "#/components/requestBodies/Control"}
      responses:
        "200": {$ref: "#/components/responses/Stored"}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "409": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs/{run}/answer:
    parameters: [{$ref: "#/components/parameters/run"}]
    post:
      operationId: answer
      summary: Answer a question, or give the result of a client tool or a long job
      description: A user answers only its own questions and client tools, and an approver only questions.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                call_id: {type: string, description: It may be left out if only one call waits for an answer.}
                output: {description: "The answer: a string, or any other JSON, which is taken as its text."}
                error: {type: string, description: "In place of output: why the tool failed, or why the person declines."}
                by: {type: string}
      responses:
        "200": {$ref: "#/components/responses/Stored"}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "409": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/results/{run}/{token}:
    parameters:
      - {$ref: "#/components/parameters/run"}
      - {name: token, in: path, required: true, schema: {type: string}}
    post:
      operationId: postJobResult
      summary: Give a long job's result
      description: This is the URL that the job got in Keel-Result-Url. Its token stands in for any other credential.
      security: []
      parameters:
        - {name: Keel-Error, in: header, schema: {type: string}, description: "Says that the job failed, and why."}
      requestBody:
        content:
          "*/*": {}
      responses:
        "200": {$ref: "#/components/responses/Stored"}
        "404": {$ref: "#/components/responses/Problem"}
        "409": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs/{run}/retry:
    parameters: [{$ref: "#/components/parameters/run"}]
    post:
      operationId: retry
      summary: Take a failed run up again, as a new run in its session
      parameters:
        - {name: Idempotency-Key, in: header, schema: {type: string}, description: "For a day, the same key gives the same retry, even if that has failed."}
      responses:
        "202": {$ref: "#/components/responses/Accepted"}
        "429": {$ref: "#/components/responses/Problem"}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "409": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs/{run}/fork:
    parameters: [{$ref: "#/components/parameters/run"}]
    get:
      operationId: previewFork
      summary: The model and system prompt that a fork would use now
      responses:
        "200":
          description: What comes from the config is left out if the process that answers does not run the agent.
          content:
            application/json:
              schema:
                type: object
                properties:
                  model: {type: string}
                  system: {type: string}
                  models: {$ref: "#/components/schemas/Strings"}
                  problem: {type: string, description: Why a fork that names no model would fail at once.}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}
    post:
      operationId: fork
      summary: Start a run in a new session that keeps the steps before one
      parameters:
        - {name: Idempotency-Key, in: header, schema: {type: string}, description: "The fork's id. The same run, session and id give the same fork."}
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [at]
              additionalProperties: false
              properties:
                at: {type: integer, minimum: 1, description: The first step that is made anew.}
                model: {type: string}
                system: {type: string, description: Replaces the system prompt.}
                results: {type: object, additionalProperties: {type: string}, description: "New outputs of kept calls, by call_id or tool."}
                session: {type: string, description: Names the new session.}
                live: {type: boolean, description: "Lets calls that are not idempotent run without approval, though the original may have made them."}
                recorded: {type: boolean, description: "Answers each call that the original made from its log, and does not run it."}
                id: {type: string, description: The same as Idempotency-Key.}
      responses:
        "202": {$ref: "#/components/responses/Accepted"}
        "429": {$ref: "#/components/responses/Problem"}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        "409": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/approvals:
    get:
      operationId: listApprovals
      summary: The calls that wait for a person
      parameters:
        - {name: agent, in: query, schema: {type: string}}
        - {name: tenant, in: query, schema: {type: string, minLength: 1}, description: Only this tenant's.}
        - {name: user, in: query, schema: {type: string, minLength: 1}, description: Only this user's.}
        - {name: label, in: query, schema: {type: array, items: {type: string}}, description: "NAME=VALUE. Repeat it for more, of which a run must have all."}
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200":
          description: A page of calls, those of the oldest prompt first.
          content:
            application/json:
              schema:
                type: object
                required: [approvals]
                properties:
                  approvals: {type: array, items: {$ref: "#/components/schemas/Approval"}}
                  next: {$ref: "#/components/schemas/Cursor"}
        "400": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/unanswered:
    get:
      operationId: listUnanswered
      summary: The calls that wait for an answer
      parameters:
        - {name: kind, in: query, schema: {enum: [question, client, job]}}
        - {name: agent, in: query, schema: {type: string}}
        - {name: tenant, in: query, schema: {type: string, minLength: 1}, description: Only this tenant's.}
        - {name: user, in: query, schema: {type: string, minLength: 1}, description: Only this user's.}
        - {name: label, in: query, schema: {type: array, items: {type: string}}, description: "NAME=VALUE. Repeat it for more, of which a run must have all."}
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200":
          description: A page of calls, those of the oldest prompt first.
          content:
            application/json:
              schema:
                type: object
                required: [calls]
                properties:
                  calls: {type: array, items: {$ref: "#/components/schemas/Unanswered"}}
                  next: {$ref: "#/components/schemas/Cursor"}
        "400": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/runs/{run}/scores:
    parameters: [{$ref: "#/components/parameters/run"}]
    post:
      operationId: addScore
      summary: Attach feedback to a run, in place of the caller's earlier score of that name
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [name, value]
              additionalProperties: false
              properties:
                name: {type: string, maxLength: 64}
                value: {type: number}
                note: {type: string, description: "At most 1,000 bytes."}
                by: {type: string, description: Who gives it. A key's or a JWT's own name replaces this.}
      responses:
        "200":
          description: The score, as it was stored.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Score"}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}
    get:
      operationId: listScores
      summary: A run's scores, oldest first. The role user gets only its own
      responses:
        "200":
          description: The scores.
          content:
            application/json:
              schema:
                type: object
                required: [scores]
                properties:
                  scores: {type: array, items: {$ref: "#/components/schemas/Score"}}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/backtests:
    get:
      operationId: listBacktests
      summary: The reports of the backtests that asked a model, newest first
      description: Each is summed up from the runs that the caller may read and the store still has. One with no such run is not listed.
      parameters:
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200":
          description: A page of reports.
          content:
            application/json:
              schema:
                type: object
                required: [backtests]
                properties:
                  backtests: {type: array, items: {$ref: "#/components/schemas/Backtest"}}
                  next: {$ref: "#/components/schemas/Cursor"}
        "400": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/backtests/{backtest}:
    parameters: [{name: backtest, in: path, required: true, schema: {type: string}}]
    get:
      operationId: getBacktest
      summary: A backtest's report, with a page of its runs' results
      parameters:
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200":
          description: The report.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Backtest"}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/usage:
    get:
      operationId: getUsage
      summary: The runs, tokens and dollars that are within the caller's reach
      parameters:
        - {name: by, in: query, schema: {type: string, enum: [tenant, user, agent, model, day, spec], default: agent}, description: The role user cannot group by model or spec.}
        - {name: since, in: query, schema: {type: string}, description: "A duration such as 7d, a date, or RFC 3339. All of that day in UTC counts."}
        - {name: tenant, in: query, schema: {type: string, minLength: 1}, description: Only this tenant's.}
        - {name: user, in: query, schema: {type: string, minLength: 1}, description: Only this user's.}
        - {name: agent, in: query, schema: {type: string}}
      responses:
        "200":
          description: A total for each group, in the order of their names. A name is missing for the runs that have none.
          content:
            application/json:
              schema:
                type: object
                required: [usage]
                properties:
                  usage:
                    type: array
                    items:
                      type: object
                      required: [runs, tokens, input, output, cached, dollars]
                      properties:
                        tenant: {type: string}
                        user: {type: string}
                        agent: {type: string}
                        model: {type: string}
                        day: {type: string, format: date}
                        spec: {type: string, description: The start of the hash of the agent's definition.}
                        first_used: {type: string, format: date-time}
                        scores:
                          type: object
                          description: The mean of each score, by name.
                          additionalProperties:
                            type: object
                            required: [mean, count]
                            properties: {mean: {type: number}, count: {type: integer}}
                        runs: {type: integer}
                        tokens: {type: integer}
                        input: {type: integer}
                        output: {type: integer}
                        cached: {type: integer}
                        dollars: {type: number}
        "400": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/activity:
    get:
      operationId: getActivity
      summary: Runs, failures, cost and time, by the day or the hour in UTC
      description: It covers the stored runs that the caller may read, sub-agents' too, by when they started. For billing, use /v1/usage, which outlives them.
      parameters:
        - {name: by, in: query, schema: {enum: [day, hour], default: day}}
        - {name: since, in: query, schema: {type: string}, description: "A duration such as 7d, a date, or RFC 3339. All of its period counts. By default it is 7 periods ago, and there may be 100."}
        - {name: tenant, in: query, schema: {type: string, minLength: 1}, description: Only this tenant's.}
        - {name: user, in: query, schema: {type: string, minLength: 1}, description: Only this user's.}
        - {name: agent, in: query, schema: {type: string}}
      responses:
        "200":
          description: Every period up to now, oldest first.
          content:
            application/json:
              schema:
                type: object
                required: [periods]
                properties:
                  periods:
                    type: array
                    items:
                      type: object
                      required: [start, runs, failed, usage]
                      properties:
                        start: {$ref: "#/components/schemas/Time"}
                        runs: {type: integer}
                        failed: {type: integer, description: "The runs that ended as error, max_steps or over_budget."}
                        usage: {$ref: "#/components/schemas/Usage"}
                        seconds:
                          type: object
                          description: How long the period's latest 200 completed runs took, waits included. It is missing if none completed.
                          required: [median, p95, of]
                          properties: {median: {type: number}, p95: {type: number}, of: {type: integer}}
        "400": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/me:
    get:
      operationId: getProfile
      summary: Who the caller is, and what it may do
      responses:
        "200":
          description: The caller. The runtime's token has no user.
          content:
            application/json:
              schema:
                type: object
                required: [role, may]
                properties:
                  role: {$ref: "#/components/schemas/Caller/properties/role"}
                  tenant: {type: string}
                  user: {type: string}
                  agents: {$ref: "#/components/schemas/Strings"}
                  expires: {$ref: "#/components/schemas/Time"}
                  may:
                    type: array
                    items: {enum: [administer, operate, converse, answer, inspect, read]}
                    description: >-
                      administer is for what all tenants share, operate for forks, retries and keys, converse for prompts and cancels,
                      answer for approvals, questions and scores, inspect for all of a run, and read for its conversation.
        default: {$ref: "#/components/responses/Problem"}

  /v1/keys:
    get:
      operationId: listKeys
      summary: The keys whose tenant and agents are within an operator's reach
      responses:
        "200":
          description: The keys by name, expired and revoked ones too. No secret is among them.
          content:
            application/json:
              schema:
                type: object
                required: [keys]
                properties:
                  keys:
                    type: array
                    items:
                      type: object
                      required: [name, role, created]
                      properties:
                        name: {type: string}
                        role: {$ref: "#/components/schemas/Caller/properties/role"}
                        tenant: {type: string}
                        agents: {$ref: "#/components/schemas/Strings"}
                        for_users: {type: boolean}
                        expires: {$ref: "#/components/schemas/Time"}
                        created: {$ref: "#/components/schemas/Time"}
                        revoked: {$ref: "#/components/schemas/Time"}
        default: {$ref: "#/components/responses/Problem"}
    post:
      operationId: addKey
      summary: Make a key
      description: >-
        It needs an operator. The key's tenant, agents and expiry are the caller's own by default, and any that go beyond those get 403.
        Revoking a key does not revoke those that it made.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [name, role]
              additionalProperties: false
              properties:
                name: {type: string, maxLength: 128, description: The key's user. It is unique over all tenants.}
                role: {$ref: "#/components/schemas/Caller/properties/role"}
                tenant: {type: string, minLength: 1}
                agents: {type: array, minItems: 1, maxItems: 100, items: {type: string}, description: Glob patterns for the only agents that it reaches.}
                for_users: {type: boolean, description: It names each request's user in the header Keel-User.}
                expires_in: {type: string, description: A duration such as 12h or 90d.}
      responses:
        "201":
          description: The key, which cannot be had again.
          content:
            application/json:
              schema:
                type: object
                required: [name, key]
                properties:
                  name: {type: string}
                  key: {type: string}
        "400": {$ref: "#/components/responses/Problem"}
        "403": {$ref: "#/components/responses/Problem"}
        "409": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/keys/{key}:
    parameters: [{name: key, in: path, required: true, schema: {type: string}, description: The key's name.}]
    delete:
      operationId: revokeKey
      summary: Stop a key within 2 seconds, open streams included
      responses:
        "204": {description: It is revoked.}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/events:
    get:
      operationId: watch
      summary: The logged events of all runs, from now on
      description: >-
        Server-sent events, one CloudEvent a message, without llm.chunk. It is not resumable: open it, and then list the runs.
      parameters: [{$ref: "#/components/parameters/types"}]
      responses:
        "200": {$ref: "#/components/responses/Events"}
        "400": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/events/{subject}:
    parameters:
      - {name: subject, in: path, required: true, schema: {type: string}, description: A literal subject that a trigger or wait_on names.}
    post:
      operationId: emit
      summary: Store an event or a batch of them, for triggers and for runs that wait
      description: >-
        It takes CloudEvents in any mode of their HTTP binding: structured, batched, or binary, where the attributes are
        ce- headers and the body, which may be empty, is the data. Other JSON becomes the data of a new CloudEvent.
        JSON with specversion counts as structured, and an array whose first element has it counts as a batch. In binary mode, a body of a
        text/ type is a string even if it looks like JSON. A subject that no trigger or wait_on names, or one of Keel's or NATS's own, gets 403.
        A stream of yours with no_ack, and with interest or work-queue retention, cannot confirm an event: it is published, and the answer is 503.
      parameters:
        - {name: Idempotency-Key, in: header, schema: {type: string}, description: The id of an event that is not a CloudEvent.}
        - {name: ce-specversion, in: header, schema: {type: string}, description: "Chooses binary mode, which also needs ce-id, ce-source and ce-type."}
      requestBody:
        content:
          application/json: {schema: {}}
          application/cloudevents+json: {schema: {type: object}}
          application/cloudevents-batch+json:
            schema:
              description: Each may have 512 KiB. If any is not valid, none is stored.
              type: array
              maxItems: 100
              items: {type: object}
          "*/*": {schema: {description: The data of an event in binary mode.}}
      responses:
        "202":
          description: The event is stored, or each event of the batch is, in order.
          content:
            application/json:
              schema:
                oneOf:
                  - $ref: "#/components/schemas/Emitted"
                  - type: object
                    required: [events]
                    properties:
                      events: {type: array, items: {$ref: "#/components/schemas/Emitted"}}
        "400": {$ref: "#/components/responses/Problem"}
        "403": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/hooks/{name}:
    parameters:
      - {name: name, in: path, required: true, schema: {type: string}, description: An entry under webhooks in keel.yaml.}
    post:
      operationId: deliver
      summary: Deliver a signed webhook
      description: The webhook's own signature or secret stands in for the token.
      security: []
      requestBody:
        required: true
        content:
          "*/*": {}
      responses:
        "200":
          description: Under the scheme slack, the event is stored and the body is empty, or the body is Slack's challenge.
          content:
            text/plain: {schema: {type: string}}
        "202": {$ref: "#/components/responses/Emitted"}
        "401": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/skills:
    get:
      operationId: listSkills
      summary: List or search the skills
      parameters:
        - {name: q, in: query, schema: {type: string}, description: Words to search for.}
        - {name: tag, in: query, schema: {type: string}}
        - {name: category, in: query, schema: {type: string}}
        - {name: trigger, in: query, schema: {enum: [event, intent_match, schedule, manual]}}
      responses:
        "200":
          description: The skills, without their bodies.
          content:
            application/json:
              schema:
                type: object
                required: [skills]
                properties:
                  skills: {type: array, items: {$ref: "#/components/schemas/Skill"}}
                  problems:
                    type: array
                    description: The first 100 mistakes in any skill, whatever the query. A skill that an edit broke stays in its last good version.
                    items:
                      type: object
                      required: [id, message]
                      properties:
                        id: {type: string}
                        message: {type: string}
        "400": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/skills/{id}:
    parameters: [{$ref: "#/components/parameters/id"}]
    get:
      operationId: getSkill
      summary: A skill, with its body
      responses:
        "200":
          description: The skill.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Skill"}}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/triggers:
    get:
      operationId: listTriggers
      summary: The triggers and wait_on patterns, with their lag and errors
      responses:
        "200":
          description: The triggers, by id.
          content:
            application/json:
              schema:
                type: object
                required: [triggers]
                properties:
                  triggers: {type: array, items: {$ref: "#/components/schemas/Trigger"}}
        default: {$ref: "#/components/responses/Problem"}

  /v1/triggers/{id}/pause:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: pauseTrigger
      summary: Have a trigger start no runs; its events wait
      responses:
        "204": {description: It is paused.}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/triggers/{id}/resume:
    parameters: [{$ref: "#/components/parameters/id"}]
    post:
      operationId: resumeTrigger
      summary: Have a trigger go on from where it was paused
      responses:
        "204": {description: It goes on.}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/deliveries:
    get:
      operationId: listDeliveries
      summary: The events that wait for an endpoint under notify, or have failed
      parameters:
        - {name: endpoint, in: query, schema: {type: string}}
        - {name: run, in: query, schema: {type: string}}
        - {name: status, in: query, schema: {enum: [waiting, failed]}}
        - {$ref: "#/components/parameters/limit"}
        - {$ref: "#/components/parameters/cursor"}
      responses:
        "200":
          description: A page, with the newest event first.
          content:
            application/json:
              schema:
                type: object
                required: [deliveries]
                properties:
                  deliveries: {type: array, items: {$ref: "#/components/schemas/Delivery"}}
                  next: {type: string}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/deliveries/retry:
    post:
      operationId: retryDeliveries
      summary: Send deliveries again now, and try each for three more days
      description: Each field narrows which are sent. With none, all are.
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                id: {type: string}
                endpoint: {type: string}
                run: {type: string}
                status: {enum: [waiting, failed]}
      responses:
        "200":
          description: They are due.
          content:
            application/json:
              schema:
                type: object
                required: [retried]
                properties:
                  retried: {type: integer}
        "400": {$ref: "#/components/responses/Problem"}
        "404": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /v1/console/links:
    post:
      operationId: createConsoleLink
      summary: A code that signs one browser in, at /#code=CODE on this process
      responses:
        "201":
          description: The code, which works once.
          content:
            application/json:
              schema:
                type: object
                required: [code, expires]
                properties:
                  code: {type: string}
                  expires: {type: string, format: date-time}
        default: {$ref: "#/components/responses/Problem"}

  /v1/console/sign-in:
    post:
      operationId: signIn
      summary: Trade a link's code for the token
      security: []
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [code]
              properties:
                code: {type: string}
      responses:
        "200":
          description: The bearer token with which the link was made.
          content:
            application/json:
              schema:
                type: object
                required: [token]
                properties:
                  token: {type: string}
        "401": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /healthz:
    get:
      operationId: health
      summary: Whether the process can go on without a restart
      description: It cannot if its embedded store has failed, or NATS has closed its connection for good.
      security: []
      responses:
        "200": {$ref: "#/components/responses/OK"}
        "503": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /readyz:
    get:
      operationId: ready
      summary: Whether the process can reach the store, and is not stopping
      description: The leaders of the streams of prompts and runs must answer within 2 s. A full store stays ready, so that approvals and deletions still reach it.
      security: []
      responses:
        "200": {$ref: "#/components/responses/OK"}
        "503": {$ref: "#/components/responses/Problem"}
        default: {$ref: "#/components/responses/Problem"}

  /metrics:
    get:
      operationId: metrics
      summary: Metrics for Prometheus
      responses:
        "200":
          description: The metrics.
          content:
            text/plain: {schema: {type: string}}
        default: {$ref: "#/components/responses/Problem"}

  /openapi.yaml:
    get:
      operationId: openapi
      summary: This file
      security: []
      responses:
        "200":
          description: This file.
          content:
            application/yaml: {schema: {type: string}}
        default: {$ref: "#/components/responses/Problem"}

  /:
    get:
      operationId: console
      summary: The console
      description: The console also gets every other GET outside /v1/. Its files hold no data, and need no token.
      security: []
      responses:
        "200":
          description: The page.
          content:
            text/html: {schema: {type: string}}
        default: {$ref: "#/components/responses/Problem"}

components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: "The runtime's token, a key from kctl keys add, or a JWT."}

  parameters:
    agent: {name: agent, in: path, required: true, schema: {type: string}}
    run: {name: run, in: path, required: true, schema: {type: string}}
    id: {name: id, in: path, required: true, schema: {type: string}}
    limit: {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 50}}
    cursor: {name: cursor, in: query, schema: {$ref: "#/components/schemas/Cursor"}}
    types:
      name: types
      in: query
      schema: {type: string}
      description: "Types or glob patterns, with commas between: llm.chunk,tool.*"

  requestBodies:
    Control:
      content:
        application/json:
          schema:
            type: object
            additionalProperties: false
            properties:
              call_id: {type: string, description: May be left out if only one call waits.}
              by: {type: string, description: "Counts only with the runtime's token. With a key or a JWT, it is the caller."}
              reason: {type: string}
              arguments:
                type: object
                additionalProperties: true
                description: Only for approve. It replaces all of the call's arguments, and is validated and bound again. After a 400 the call still waits.

  responses:
    Problem:
      description: >-
        What went wrong. Any operation may answer 401 (no valid credentials), 403 (not for this caller, or another site's page), 413 (too large),
        503 (try again) or 507 (the store is full). A 429 means that a quota is used up, and has the header Retry-After.
      content:
        application/problem+json:
          schema:
            type: object
            required: [title, status, detail]
            properties:
              title: {type: string}
              status: {type: integer}
              detail: {type: string, description: The cause and the fix.}
    Accepted:
      description: It is stored, and the run will end whatever is killed.
      headers:
        Location: {schema: {type: string}, description: The run.}
      content:
        application/json:
          schema:
            type: object
            required: [run, agent, session]
            properties:
              run: {type: string}
              agent: {type: string}
              session: {type: string}
              tenant: {type: string}
              user: {type: string}
    Stored:
      description: The request is stored.
      content:
        application/json:
          schema:
            type: object
            required: [run, ok]
            properties:
              run: {type: string}
              ok: {const: true}
    Emitted:
      description: The event is stored.
      content:
        application/json: {schema: {$ref: "#/components/schemas/Emitted"}}
    Events:
      description: A stream of messages, each of whose data is an Event.
      content:
        text/event-stream: {schema: {$ref: "#/components/schemas/Event"}}
    OK:
      description: It can.
      content:
        text/plain: {schema: {type: string}}

  schemas:
    Backtest:
      type: object
      required: [id, started, summary]
      properties:
        id: {type: string}
        started: {type: string, format: date-time}
        finished: {type: string, format: date-time, description: "It is missing while the backtest is under way, or if it was killed."}
        config: {type: string, description: The name of the candidate's file.}
        model: {type: string}
        judge: {type: string, description: The question that a model judged the answers by.}
        stopped: {type: string, description: Why some runs were left untested.}
        summary: {$ref: "#/components/schemas/BacktestSummary"}
        results: {type: array, items: {$ref: "#/components/schemas/BacktestResult"}, description: A list of reports leaves them out.}
        next: {$ref: "#/components/schemas/Cursor"}
    BacktestSummary:
      type: object
      required: [runs, same, changed, diverged, failed, differs, failing]
      properties:
        runs: {type: integer}
        same: {type: integer}
        changed: {type: integer}
        diverged: {type: integer}
        failed: {type: integer}
        differs: {$ref: "#/components/schemas/Rate"}
        failing: {type: integer, description: "The runs that fail a check or, with no checks, that are not the same."}
        causes:
          type: array
          items:
            type: object
            properties: {cause: {type: string}, runs: {type: integer}, examples: {type: array, items: {type: string}}, detail: {type: string}}
        checks:
          type: array
          items:
            type: object
            properties:
              expect: {type: string}
              before: {$ref: "#/components/schemas/Rate"}
              after: {$ref: "#/components/schemas/Rate"}
              repeated: {$ref: "#/components/schemas/Rate"}
        judged:
          type: object
          properties:
            label: {type: string, enum: [model-labelled]}
            better: {type: integer}
            worse: {type: integer}
            tie: {type: integer}
            not_judged: {type: integer}
            wins: {$ref: "#/components/schemas/Rate"}
        noise: {$ref: "#/components/schemas/Rate"}
        before: {$ref: "#/components/schemas/BacktestTotals"}
        after: {$ref: "#/components/schemas/BacktestTotals"}
        paid: {$ref: "#/components/schemas/Usage"}
    BacktestTotals:
      type: object
      description: Of the runs whose new run reached its end.
      properties:
        runs: {type: integer}
        completed: {$ref: "#/components/schemas/Rate"}
        steps: {type: integer}
        usage: {$ref: "#/components/schemas/Usage"}
        seconds: {type: number}
    Rate:
      type: object
      description: A share of trials, with its 95% Wilson interval.
      required: [count, of, low, high]
      properties: {count: {type: integer}, of: {type: integer}, low: {type: number}, high: {type: number}}
    BacktestResult:
      type: object
      required: [run, agent, session, outcome]
      properties:
        run: {type: string}
        agent: {type: string}
        session: {type: string}
        tenant: {type: string}
        user: {type: string}
        file: {type: string}
        outcome: {type: string, enum: [same, changed, diverged, failed]}
        causes: {type: array, items: {type: string}}
        error: {type: string}
        note: {type: string}
        input: {type: string}
        changes:
          type: array
          items:
            type: object
            properties: {what: {type: string}, cause: {type: string}, steps: {type: array, items: {type: integer}}, diff: {type: string}}
        before: {$ref: "#/components/schemas/BacktestRun"}
        after: {$ref: "#/components/schemas/BacktestRun"}
        divergence:
          type: object
          properties:
            new: {$ref: "#/components/schemas/BacktestCall"}
            old: {type: array, items: {$ref: "#/components/schemas/BacktestCall"}}
        checks:
          type: array
          items:
            type: object
            properties: {expect: {type: string}, passed: {type: boolean}, passed_before: {type: boolean}, error: {type: string}}
        judgement:
          type: object
          properties:
            verdict: {type: string, enum: [better, worse, tie, not_judged]}
            label: {type: string, enum: [model-labelled]}
            model: {type: string}
            reasons: {type: array, items: {type: string}}
        repeats:
          type: array
          items:
            type: object
            properties: {outcome: {type: string}, passed: {type: array, items: {type: boolean}}}
        paid: {$ref: "#/components/schemas/Usage"}
    BacktestRun:
      type: object
      properties:
        status: {type: string, description: A new run that diverged is stopped.}
        output: {type: string}
        result: {description: "The answer as JSON, or null if there is no output schema."}
        error: {type: object, properties: {source: {type: string}, message: {type: string}}}
        model: {type: string}
        calls: {type: array, items: {$ref: "#/components/schemas/BacktestCall"}}
        steps: {type: integer}
        usage: {$ref: "#/components/schemas/Usage"}
        seconds: {type: number}
    BacktestCall:
      type: object
      properties: {step: {type: integer}, name: {type: string}, arguments: {}, approval: {type: boolean}, status: {type: string}}
    Score:
      type: object
      required: [name, value, time]
      properties:
        name: {type: string}
        value: {type: number}
        note: {type: string}
        by: {type: string}
        caller: {$ref: "#/components/schemas/Caller"}
        time: {type: string, format: date-time}
    Emitted:
      type: object
      required: [id, subject, stream]
      properties:
        id: {type: string}
        subject: {type: string}
        stream: {type: string}
    Cursor: {type: string, description: "A page's next, which is absent on the last page. Send the same filters and order with it. Later pages leave out runs that were sent after the first page, and under the orders cost and time a run that is under way can move between pages."}
    Time: {type: string, format: date-time}
    Strings: {type: array, items: {type: string}}
    Status: {enum: [queued, running, waiting, completed, max_steps, over_budget, cancelled, error]}

    Prompt:
      type: object
      description: JSON is a prompt if it has text, attachments, or an object as state or sections, and may then have no other keys than these. Other JSON is itself the text.
      properties:
        text: {type: string}
        id: {type: string}
        session: {type: string}
        model: {type: string}
        tools: {$ref: "#/components/schemas/Strings"}
        client_tools:
          type: array
          maxItems: 128
          description: Tools that the sender runs. A call to one waits for its answer.
          items:
            type: object
            required: [name]
            additionalProperties: false
            properties:
              name: {type: string}
              description: {type: string}
              parameters: {type: object, additionalProperties: true}
        attended: {type: boolean, description: "A person follows the run, so it has ask_user. Only an operator may set it."}
        skills: {$ref: "#/components/schemas/Strings"}
        skill: {type: string}
        attachments: {type: array, items: {$ref: "#/components/schemas/Attachment"}}
        history: {type: array, maxItems: 10000, items: {$ref: "#/components/schemas/Message"}, description: "The conversation as the sender has it. The session branches where the user's messages differ."}
        compact: {type: boolean, description: "The run compacts the session and gives no answer. Only an operator may set it."}
        follows: {type: string, description: An ended run of the session to go on from.}
        instructions: {type: string, description: "Text for this run only, which the model gets as a user's message."}
        output_schema: {type: object}
        sections: {type: object, additionalProperties: {type: [string, "null"]}, description: "Like state and model, it needs an operator or a key for users."}
        state: {type: object}
        caller: {$ref: "#/components/schemas/Caller", description: "Only an operator may state it, within its tenant."}
        labels: {$ref: "#/components/schemas/Labels"}

    Caller:
      type: object
      properties:
        tenant: {type: string}
        user: {type: string}
        role: {enum: [user, viewer, approver, operator]}

    Labels: {type: object, additionalProperties: {type: string}}

    Attachment:
      type: object
      required: [data]
      properties:
        name: {type: string}
        media_type: {type: string}
        data: {type: string, contentEncoding: base64}

    Usage:
      type: object
      required: [input, output, cached]
      properties:
        input: {type: integer}
        output: {type: integer}
        cached: {type: integer}
        cache_write: {type: integer}
        dollars: {type: number}
        estimated: {type: boolean, description: "Keel has estimated some of it, since the provider did not report it."}
        estimated_input: {type: integer, description: The part of input that is an estimate.}

    Run:
      type: object
      required: [run, agent, session, status, input, time, steps, usage]
      properties:
        run: {type: string}
        agent: {type: string}
        session: {type: string}
        caller: {$ref: "#/components/schemas/Caller"}
        labels: {$ref: "#/components/schemas/Labels"}
        parent_run: {type: string}
        joined: {type: string, description: "The run that took its prompt in, under when_busy: steer."}
        trigger: {type: string, description: The skill whose trigger started it.}
        origin:
          type: object
          description: The run and step that it was forked or retried from.
          required: [kind, run, step]
          properties:
            kind: {enum: [fork, retry]}
            run: {type: string}
            step: {type: integer}
        status: {$ref: "#/components/schemas/Status"}
        input: {type: string}
        time: {$ref: "#/components/schemas/Time"}
        ended: {$ref: "#/components/schemas/Time"}
        steps: {type: integer}
        usage: {$ref: "#/components/schemas/Usage"}
        unknown_calls: {type: integer}
        error:
          type: object
          required: [source, message]
          properties:
            source: {type: string}
            message: {type: string}

    Started:
      type: object
      required: [run, agent, session]
      properties:
        run: {type: string}
        agent: {type: string}
        session: {type: string}
        tenant: {type: string}
        user: {type: string}
        status: {enum: [queued, running, waiting], description: Only with wait.}
        waiting_for:
          type: array
          description: Only with wait. It is empty if Keel stopped waiting for a run that was queued or at work.
          items:
            type: object
            required: [kind, run]
            properties:
              kind: {enum: [approval, question, client, job, time, event, run]}
              run: {type: string, description: "The run of the call, which may be a sub-agent's. For the kind run, the one that this is queued behind."}
              call_id: {type: string}
              name: {type: string}
              arguments: {type: object}
              question: {type: string}
              options: {$ref: "#/components/schemas/Strings"}
              schema: {type: object}
              self: {type: boolean}
              expires: {$ref: "#/components/schemas/Time"}

    Ended:
      type: object
      required: [run, session, status, output, usage]
      properties:
        run: {type: string}
        session: {type: string}
        status: {$ref: "#/components/schemas/Status"}
        output: {type: string}
        cut: {type: boolean}
        result: {description: "The answer as JSON, if there is an output schema."}
        usage: {$ref: "#/components/schemas/Usage"}
        error: {$ref: "#/components/schemas/Run/properties/error"}
        spent: {type: string}
        quota: {type: object}
        unknown_calls: {type: integer}
        joined: {type: string, description: The run under way that took the prompt in.}

    Event:
      type: object
      description: A CloudEvent. docs/protocol.md gives each type's data.
      required: [specversion, id, source, type, time, agent, session, run, sequence, data]
      properties:
        specversion: {const: "1.0"}
        id: {type: string}
        source: {type: string}
        type: {type: string}
        time: {$ref: "#/components/schemas/Time"}
        datacontenttype: {type: string}
        agent: {type: string}
        session: {type: string}
        tenant: {type: string}
        user: {type: string}
        run: {type: string}
        sequence: {type: string}
        step: {type: integer}
        parentrun: {type: string}
        traceparent: {type: string}
        triggerdepth: {type: integer}
        triggerchain: {type: string}
        data: {type: object, additionalProperties: true}

    ToolCall:
      type: object
      required: [call_id, name]
      additionalProperties: true
      properties:
        call_id: {type: string}
        name: {type: string}
        arguments: {type: object, additionalProperties: true}
        raw_arguments: {type: string}

    Message:
      type: object
      required: [role]
      additionalProperties: true
      properties:
        role: {enum: [user, assistant, tool]}
        text: {type: string}
        attachments: {type: array, items: {$ref: "#/components/schemas/Attachment"}}
        internal: {type: boolean, description: Keel wrote this user message.}
        steering: {type: boolean, description: This user message is a later prompt that joined the turn.}
        reasoning: {type: string}
        tool_calls: {type: array, items: {$ref: "#/components/schemas/ToolCall"}}
        call_id: {type: string}
        name: {type: string}
        failed: {type: boolean}
        status: {type: string, description: "How a failed call ended, as in tool.result. After unknown, it may have had its effect."}
        cut: {type: boolean, description: This answer did not reach its end.}

    Request:
      type: object
      required: [model, system, messages, tools]
      properties:
        model: {type: string}
        system: {$ref: "#/components/schemas/Strings"}
        messages: {type: array, items: {$ref: "#/components/schemas/Message"}}
        tools:
          type: array
          items:
            type: object
            required: [name, parameters]
            properties:
              name: {type: string}
              description: {type: string}
              parameters: {type: object, additionalProperties: true}
        output_schema: {type: object, additionalProperties: true}
        temperature: {type: number}
        max_output_tokens: {type: integer}
        options: {type: object, additionalProperties: true}

    Approval:
      type: object
      required: [run, agent, session, since, call_id, name, arguments]
      properties:
        run: {type: string}
        agent: {type: string}
        session: {type: string}
        tenant: {type: string}
        user: {type: string}
        labels: {$ref: "#/components/schemas/Labels"}
        parent_run: {type: string}
        since: {$ref: "#/components/schemas/Time"}
        call_id: {type: string}
        name: {type: string}
        arguments: {type: object, additionalProperties: true}
        reason: {type: string, description: "What to show the person: the warnings, then the rule's condition."}
        self: {type: boolean, description: The run's own user may answer.}
        void_on: {type: object, additionalProperties: true, description: "The events that withdraw the approval, and the variables that their filters read."}
        acts_as: {type: array, items: {type: string}, description: "The other tools whose work the call does, such as download_file for view_image with a url."}
        warnings: {type: array, items: {type: string}, description: Why the call waits whatever the agent's rules say. No standing answer may approve it.}
        expires: {$ref: "#/components/schemas/Time"}

    Unanswered:
      type: object
      required: [run, agent, session, since, call_id, name, kind]
      properties:
        run: {type: string}
        agent: {type: string}
        session: {type: string}
        tenant: {type: string}
        user: {type: string}
        labels: {$ref: "#/components/schemas/Labels"}
        parent_run: {type: string}
        since: {$ref: "#/components/schemas/Time"}
        call_id: {type: string}
        name: {type: string}
        kind: {enum: [question, client, job]}
        arguments: {type: object, additionalProperties: true, description: What a client tool or a job is to run with.}
        question: {type: string}
        options: {$ref: "#/components/schemas/Strings"}
        schema: {type: object, additionalProperties: true, description: A JSON Schema that the answer to the question must fit.}
        held: {type: boolean, description: "The tool that asks is still running, so the question does not outlast its process."}
        expires: {$ref: "#/components/schemas/Time"}

    Agent:
      type: object
      required: [name, tools, hosts]
      properties:
        name: {type: string}
        description: {type: string}
        tools: {$ref: "#/components/schemas/Strings"}
        hosts: {$ref: "#/components/schemas/Strings"}
        max_running: {type: integer}

    SessionInfo:
      type: object
      required: [agent, session, turn_count]
      properties:
        agent: {type: string}
        session: {type: string}
        tenant: {type: string}
        user: {type: string}
        active_run: {type: string}
        turn_count: {type: integer}
        updated: {$ref: "#/components/schemas/Time"}

    Session:
      type: object
      required: [agent, session, turn_count, turns, messages]
      properties:
        agent: {type: string}
        session: {type: string}
        tenant: {type: string}
        user: {type: string}
        active_run: {type: string}
        turn_count: {type: integer}
        updated: {$ref: "#/components/schemas/Time"}
        turns:
          type: array
          items:
            type: object
            required: [run, status, input, output, usage, started, ended]
            properties:
              run: {type: string}
              status: {$ref: "#/components/schemas/Status"}
              input: {type: string}
              output: {type: string}
              cut: {type: boolean, description: The output is an answer that did not reach its end.}
              message_count: {type: integer, description: How many of the session's messages are this turn's.}
              usage: {$ref: "#/components/schemas/Usage"}
              started: {$ref: "#/components/schemas/Time"}
              ended: {$ref: "#/components/schemas/Time"}
        messages: {type: array, items: {$ref: "#/components/schemas/Message"}}
        state: {type: object, additionalProperties: true}
        sections: {type: object, additionalProperties: {type: string}}
        plan: {type: array, items: {type: object}}
        summary: {type: string, description: From the latest compaction.}
        snapshots:
          type: array
          items:
            type: object
            required: [name, time, turn_count]
            properties:
              name: {type: string}
              time: {$ref: "#/components/schemas/Time"}
              turn_count: {type: integer}

    Skill:
      type: object
      required: [id, description]
      properties:
        id: {type: string}
        description: {type: string}
        tags: {$ref: "#/components/schemas/Strings"}
        category: {type: string}
        tools: {$ref: "#/components/schemas/Strings"}
        dependencies: {$ref: "#/components/schemas/Strings"}
        examples:
          type: array
          items:
            type: object
            properties:
              input: {type: string}
              output: {type: string}
        permissions: {}
        output_schema: {type: object, additionalProperties: true}
        trigger: {type: object, additionalProperties: true, description: As in its front matter.}
        disable_model_invocation: {type: boolean, description: 'The model cannot list, search or load it.'}
        path: {type: string}
        body: {type: string}

    Delivery:
      type: object
      required: [id, endpoint, run, type, time, status, attempts]
      properties:
        id: {type: string, description: Its webhook-id.}
        endpoint: {type: string}
        run: {type: string}
        type: {type: string}
        time: {type: string, format: date-time}
        status: {enum: [waiting, failed]}
        attempts: {type: integer}
        next_attempt: {type: string, format: date-time}
        last_error: {type: string}

    Trigger:
      type: object
      required: [id, type, paused, running, lag, fired, filtered, errors]
      properties:
        id: {type: string}
        type: {enum: [event, schedule, wait_on]}
        subject: {type: string}
        stream: {type: string}
        cron: {type: string}
        agent: {type: string}
        paused: {type: boolean}
        running: {type: boolean}
        problem: {type: string}
        lag: {type: integer}
        waiting: {type: integer, description: The events that wait in its batches.}
        batches: {type: integer}
        next_batch: {$ref: "#/components/schemas/Time"}
        fired: {type: integer, description: 'The runs that it has started, so a batch counts once.'}
        filtered: {type: integer}
        errors: {type: integer}
        last_error: {type: string}
        last_error_at: {$ref: "#/components/schemas/Time"}
        next_tick: {$ref: "#/components/schemas/Time"}
