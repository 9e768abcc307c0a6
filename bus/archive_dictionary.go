package bus

// Records are compressed one by one, so that each can be read and erased alone. A dictionary of
// the words that most of them have makes a small one a quarter smaller.
//
// Stored records refer to it by its id, so it must never change. A new one needs a new id,
// and the decoder must keep this one too.
const dictionaryID = 0x4b45_0001

// dictionary has the most common parts last, where they are cheapest to refer to.
const dictionary = sessionWords + rareEventWords + commonEventWords

const sessionWords = "\x87\xa6stream\xb0KV_KEEL_SESSIONS\xa5owner\xd9$session.default.s_" +
	"\xa4prev\xcf\x00\x00\x00\x00\x00\x00\x00\x00\xa4last\xcf\x00\x00\x00\x00\x00\x00\xa4msgs\x92\x94\xd9L$KV.KEEL_SESSIONS.default.s_.turn." +
	"\x82\xa6format\x01\xa5value\x8c\xa2id\xb8\xa3run\xbar_\xa6status\xa9completed\xa5input\xa6output\xd9" +
	"\xa5usage\x83\xa5input\xa6output\xa6cached\x00\xa7dollars\xcb\xa7started\xd7\xff\xa5ended\xd7\xff\xa4spec\xd9 " +
	"\xa8messages\x92\x82\xa4role\xa4user\xa4text\xa9reasoning\xa6opaque" +
	"\x82\xa4role\xa9assistant\xaatool_calls\x91\x85\xa7call_id\xa6call_\xa4name\xa9arguments\xc4" +
	"\"}\xa5until\xc7\x0c\xff\x00\x00\x00\x00\xff\xff\xff\xf1\x88n\t\x00\xa6budget\x80\x84\xa4role\xa4tool\xa4text" +
	"\x82\xa4role\xa9assistant\xa4text\xd9\xa7in_view\xa8standing\x83\xa5recap\x81\xa7summary\xa0\xa6tokens\xa5turns\x01\x94\xd9" +
	".head\xcf\x00\x00\x00\x00\x00\x82\xa6format\x01\xa5value\x85\xa3run\xbar_\xaaprompt_seq\xa6active\xc2\xa4last\xb8" +
	"\xa5turns\x01\xa4runs\x91\xbar_\xa6source\x82\xa6stream\xb0KV_KEEL_SESSIONS\xa3seq\xcf\x00\x00\x00\x00\x00"

// eventTail is what follows an event's type.
const eventTail = `","datacontenttype":"application/json","time":"20`

const rareEventWords = `"parentrun":"r_","traceparent":"00-","triggerchain":"","triggerdepth":1,"tenant":"","user":"` +
	`","type":"skill.indexed` + eventTail + `"data":{"available":[],"enabled":[],"summary":"` +
	`","type":"llm.retry` + eventTail + `"data":{"attempt":2,"error":"","model":"","failure":{"model":"","message":"","fault":"` +
	`","type":"approval.requested` + eventTail + `"reason":"","expires":"` +
	`","type":"approval.resolved` + eventTail + `","approved":true,"by":"` +
	`","type":"tool.start` + eventTail + `"cache_write":,"dollars":0.00,"estimated":true,"opaque":{"error":{"source":"provider","message":"`

const commonEventWords = "\x86\xa6stream\xa9KEEL_RUNS\xa5owner\xberun.r_\xa6source\x82\xa6stream\xa9KEEL_RUNS\xa3seq\xcf\x00\x00\x00\x00\x00" +
	"keel.log.r_.default.s_.run.started\xcf\x00\x00\x00\x00\x00" +
	`{"specversion":"1.0","id":"r_-00000001","source":"/keel/runs/r_","type":"run.started` + eventTail +
	`Z","agent":"default","session":"s_","run":"r_","sequence":"00000001","data":{"input":"","prompt_id":"","model":"` +
	`","prompt_seq":,"prompt_time":"20Z","turns":0,"after":"","reply":"_INBOX.` +
	`","type":"step.start` + eventTail + `","step":1,"data":{"spec":"","model":"","delivery":1,"holder":"` +
	`","type":"llm.response` + eventTail + `","step":1,"data":{"text":"","reasoning":"","tool_calls":[{"call_id":"call_","name":"","arguments":{"` +
	`"}}],"finish":"tool_calls","usage":{"input":,"output":,"cached":0},"request":"` +
	`","reasoning":"","tool_calls":[],"finish":"stop","usage":{"input":` +
	`","type":"tool.call` + eventTail + `","step":1,"data":{"call_id":"call_` +
	`","type":"tool.result` + eventTail + `","status":"ok","output":"","took":` +
	`","type":"step.end` + eventTail + `","step":1,"data":{"usage":{"input":` +
	`","type":"run.ended` + eventTail + `,"data":{"status":"completed","output":"`
