// Package providers is the interface to language models. It needs no NATS server.
//
// Begin with [Provider], which makes one attempt at one [Request] and fails with an
// [Error]. The subpackages anthropic, openai, openaichat, gemini and scripted
// implement it. [Chain] wraps a provider in [Middleware], and [Stream] reads its
// answer with a range loop. The runtime keeps its providers and models in a [Registry].
//
// # Endpoints
//
// A query in a base URL, such as ?api-version=preview, goes with every request. An anthropic-beta header is
// added to Keel's, and does not replace it. An api_key_file must exist at start-up, and calls are retried
// while it is later missing or empty. A file that [Endpoint].APIKeyFunc reads is not protected from agents,
// so keep it outside the workspace.
//
// requests_per_minute reserves evenly spaced times in the store, so the workers' clocks must agree to well
// within a second. It counts attempts, of which one may be several HTTP requests, and does not count
// generate_image.
//
// Of the local servers, only llama.cpp has been run. Reasoning that a server leaves between <think> tags
// stays in the text, so turn on the server's reasoning parser.
//
// # Options
//
// For anthropic, thinking: true is adaptive, or a budget of up to 8,192 tokens on Claude 4.5 and earlier.
// Fable, Opus 5.5 and the 5.6 models always think, and Sonnet 5.5 takes between_tools for "off". Opus 5,
// Sonnet 5.5 and Haiku 5.5 turn thinking off only up to effort: high. Fast speed is refused on Haiku, on
// Sonnet up to 5.5, and on Opus 4.5 and 4.7. The output limit is 32,000 tokens unless one is set.
//
// For gemini, thinking_level needs Gemini 3, and cannot go with a budget. DeepSeek thinks by default, and
// then ignores the temperature. For qwen, thinking_budget turns thinking on, and a model that thinks is
// always asked for a stream, as some demand.
//
// In extra, objects are merged, null removes a field, and tools adds to the agent's.
//
// # Files, schemas and caching
//
// Every service gets text and images. A file that it cannot take fails a new prompt, and becomes a note in
// earlier messages and in tools' results.
//
//   - anthropic takes PDFs. From Claude 4.5 it enforces the shape of an output schema that has no references
//     or free-form objects. Keel marks the system prompt and the last message for its cache.
//   - openai takes PDFs, and an object schema, in strict mode if it qualifies. It gets a cache key.
//   - openai-chat sends PDFs to OpenAI and OpenRouter. It sends an object schema, but beside tools only to
//     OpenAI, which also gets a cache key. It recognizes OpenAI by its host, or by a model id such as gpt-5
//     or o3.
//   - gemini takes PDFs, audio, video and HEIC. It enforces a schema, but beside tools only from Gemini 3.
//   - deepseek and qwen take no other files, and use JSON mode when there are no tools.
//
// # Images
//
// An image over a service's limit is scaled down, and a GIF, WebP, BMP or TIFF that it does not take is
// converted. A damaged image becomes a note, as do the oldest when there are too many. The session keeps the
// originals. The limits, before base64, are:
//
//	Service    Also takes  Each image                  Each request
//	Anthropic  GIF, WebP   3.75 MB, 8,000 px a side    100 images, 20 MB
//	OpenAI     WebP        15 MB, 28 million pixels    500 images, 35 MB
//	Gemini     WebP        5.25 MB                     900 images, 13 MB
//	Any other              the lowest of those         100 images, 13 MB
//
// Among over 20 images, Anthropic takes 2,000 pixels a side. Mistral's models take 8 images, by its vision
// guide. Gemini's figure keeps a request within 20 MB, its limit before Google raised that for some kinds of
// data. If a server still refuses the images, the request is sent with the latest four, and then with none. A
// new prompt's own images are never left out in that way.
//
// [ImageGenerator] makes one image in the service's default size and quality, with no options. It uses
// OpenAI's Images API, or generateContent on a Gemini image model, but not Imagen. An answer that only links
// to the image is an error, and the link is never fetched. Call it on the provider itself, since the result
// of [Chain] lacks it. It is tested only on mock servers.
//
// # Histories
//
// Every request begins and ends on the user's side, and has one result directly after each call. A short note
// fills in for what is missing. Over Chat Completions there is one system message, and the roles alternate.
// Mistral's models get call ids of nine characters. If a server refuses the ids, the system role or a
// parameter's name, the provider sends the request again in a form that it takes, and remembers that for the
// model.
//
// # Tools
//
// A tool's schema is sent in a form that no service is known to refuse. The tool's own schema still checks
// each call.
//
//   - A name that the service refuses, such as $filter, gets an alias. Calls come back with the real names.
//   - anyOf, oneOf, allOf, not or enum at the root moves into the description, and its branches' properties
//     join the root's. A pattern with look-around, back-references or \p also moves into the description.
//   - A $ref at the root is replaced by its target. One that leads nowhere allows any value, as do an array
//     without items and a required name without a property.
//   - Draft-07 tuples, draft-04 exclusive bounds, types such as int, and OpenAPI's example take their forms
//     in draft 2020-12.
//   - $schema, unknown keywords, and keywords with a value of the wrong kind are dropped.
//
// A call's arguments stream as the model writes them, except from Gemini. Anthropic streams them only with
// the header "anthropic-beta: fine-grained-tool-streaming-2025-05-14". Keel sends that to Anthropic's own
// host, and [Endpoint].Headers can send it to a gateway.
//
// # Reasoning
//
// Signed or encrypted reasoning is stored with the answer, and goes back only to the type, base URL and model
// that made it. Newer Claude models refuse their own thinking once anything before it has changed, as after a
// compaction, so it is then left out. If a service rejects stored reasoning, the request is sent once more
// without it.
//
// Fable, and Opus and Sonnet from 5.5, write the note that introduces a tool call as a thinking block, which
// becomes the response's notes. With no thinking option, Fable and the 5.5 models at Anthropic's own host
// return only notes, as does thinking: between_tools. Otherwise the notes are the block before each call,
// which is reasoning where the model wrote no note.
//
// # Errors
//
// The statuses 408, 409, 429 and 5xx, and a proxy's error page, are [Unavailable], as is a malformed answer.
// A spending limit or a spent daily quota is [QuotaExhausted]. An answer over 128 MiB on the wire is
// [Rejected]. A model that adds nothing after a tool's result is asked once for its answer before that counts
// as [Incomplete]. A refusal or a filter is no error: it is an answer whose finish is filtered, with the
// reason in stop_details and no tool calls.
//
// # Known models
//
// [Known] reads internal/catalog/models.json, whose package says where the figures come from and how to
// refresh them. The window of a GPT-5 model is its limit on input. Clouds keep their own dates, so for a year
// a config that names a retired model still gets its last window and price. Any other Claude, Gemini, or GPT
// from 5 on is assumed to see images.
//
// The prices omit fast modes, search fees, and the higher rates for long prompts: over 272,000 tokens from
// GPT-5.4, 256,000 for Qwen, and 100,000 for Haiku 5.5. DeepSeek's are its peak rates, which are twice those
// off-peak. Those of Gemini 3.6 to 3.8 are the list prices, twice the introductory ones of 2026. Qwen's are
// the international ones, and qwen-plus charges 4 dollars for output while it thinks.
package providers
