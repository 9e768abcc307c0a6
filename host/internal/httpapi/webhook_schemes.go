package httpapi

import (
	"bytes"
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// schemes has, for each kind of sender, what checks a delivery and returns its id, type and data.
var schemes = map[string]func(hook config.Webhook, header http.Header, body []byte) (keel.Emission, error){
	config.SchemeBearer:   verifyBearer,
	config.SchemeGitHub:   verifyGitHub,
	config.SchemeHMAC:     verifyHMAC,
	config.SchemeSlack:    verifySlack,
	config.SchemeStandard: verifyStandard,
	config.SchemeStripe:   verifyStripe,
}

// requestID is the id of a delivery whose scheme defines none. Without an Idempotency-Key each request
// is an event, since senders repeat a body on purpose, as Alertmanager does while its alerts keep firing.
func requestID(header http.Header) string {
	return cmp.Or(strings.Trim(header.Get("Idempotency-Key"), `"`), rand.Text())
}

// verifyBearer takes the secret itself, as Alertmanager and GitLab send it.
func verifyBearer(hook config.Webhook, header http.Header, body []byte) (keel.Emission, error) {
	name := cmp.Or(hook.Header, "Authorization")
	given := header.Get(name)
	if kind, token, _ := strings.Cut(given, " "); strings.EqualFold(kind, "Bearer") {
		given = token
	}
	// Hashes are compared, so that the time taken does not tell the secret's length.
	if !hmac.Equal(sign(strings.TrimSpace(given), nil), sign(strings.TrimSpace(hook.Secret), nil)) {
		return keel.Emission{}, fmt.Errorf("%s is missing, or does not have this webhook's secret", name)
	}
	return keel.Emission{ID: requestID(header), Data: body}, nil
}

func verifyGitHub(hook config.Webhook, header http.Header, body []byte) (keel.Emission, error) {
	if !isHexOf(header.Get("X-Hub-Signature-256"), "sha256=", sign(hook.Secret, body)) {
		return keel.Emission{}, errors.New("X-Hub-Signature-256 is missing, or does not match the body")
	}
	// Unless it is told otherwise, GitHub sends its JSON in a form.
	return keel.Emission{
		ID: cmp.Or(header.Get("X-GitHub-Delivery"), naming.Digest(string(body))), Type: typeOf("com.github.", header.Get("X-GitHub-Event")), Data: formPayload(body),
	}, nil
}

// verifyHMAC takes the forms in which senders write the HMAC-SHA256 of a body: hex or base64, alone or
// after a label such as sha256=, and several with commas between while a secret is being replaced.
func verifyHMAC(hook config.Webhook, header http.Header, body []byte) (keel.Emission, error) {
	sum := sign(hook.Secret, body)
	inBase64 := []byte(base64.StdEncoding.EncodeToString(sum))
	for item := range strings.SplitSeq(header.Get(hook.Header), ",") {
		item = strings.TrimSpace(item)
		_, labelled, _ := strings.Cut(item, "=")
		for _, signature := range []string{item, labelled} {
			if isHexOf(signature, "", sum) || hmac.Equal([]byte(signature), inBase64) {
				return keel.Emission{ID: requestID(header), Data: body}, nil
			}
		}
	}
	return keel.Emission{}, fmt.Errorf("%s is missing, or is not the HMAC-SHA256 of the body", hook.Header)
}

func verifyStandard(hook config.Webhook, header http.Header, body []byte) (keel.Emission, error) {
	verifier, err := standard.NewWebhook(hook.Secret)
	if err != nil {
		return keel.Emission{}, err
	}
	return keel.Emission{ID: header.Get(standard.HeaderWebhookID), Data: body}, verifier.Verify(body, header)
}

// verifyStripe reads a header such as t=1700000000,v1=…,v1=…,v0=…, in which only v1 counts. The key is
// the whole secret with its whsec_, unlike that of Standard Webhooks.
func verifyStripe(hook config.Webhook, header http.Header, body []byte) (keel.Emission, error) {
	items := strings.Split(strings.ReplaceAll(header.Get("Stripe-Signature"), " ", ""), ",")
	var timestamp string
	for _, item := range items {
		if value, ok := strings.CutPrefix(item, "t="); ok {
			timestamp = value
		}
	}
	sum := sign(hook.Secret, []byte(timestamp+"."), body)
	if !slices.ContainsFunc(items, func(item string) bool { return isHexOf(item, "v1=", sum) }) {
		return keel.Emission{}, errors.New("Stripe-Signature is missing, or does not match the body")
	}
	id := cmp.Or(gjson.GetBytes(body, "id").Str, naming.Digest(string(body)))
	return keel.Emission{ID: id, Type: typeOf("com.stripe.", gjson.GetBytes(body, "type").Str), Data: body}, checkFresh(timestamp)
}

// verifySlack takes the Events API's JSON, an interaction's JSON in a form, and a slash command's form.
func verifySlack(hook config.Webhook, header http.Header, body []byte) (keel.Emission, error) {
	timestamp := header.Get("X-Slack-Request-Timestamp")
	if !isHexOf(header.Get("X-Slack-Signature"), "v0=", sign(hook.Secret, []byte("v0:"+timestamp+":"), body)) {
		return keel.Emission{}, errors.New("X-Slack-Signature is missing, or does not match the body")
	}
	data, kind := formPayload(body), ""
	if gjson.ValidBytes(data) {
		kind = cmp.Or(gjson.GetBytes(data, "event.type").Str, gjson.GetBytes(data, "type").Str)
	} else {
		data, kind = formAsJSON(body), "command"
	}
	data, err := sjson.DeleteBytes(data, "token") // It is the app's older secret, which the model must not see.
	id := cmp.Or(gjson.GetBytes(data, "event_id").Str, naming.Digest(timestamp, string(body)))
	return keel.Emission{ID: id, Type: typeOf("com.slack.", kind), Data: data}, cmp.Or(err, checkFresh(timestamp))
}

// slackChallenge is the type of the request by which Slack checks a URL, before it sends events there.
const slackChallenge = "com.slack.url_verification"

// sign returns the HMAC-SHA256 of some parts, one after another.
func sign(secret string, parts ...[]byte) []byte {
	mac := hmac.New(sha256.New, []byte(secret))
	for _, part := range parts {
		mac.Write(part)
	}
	return mac.Sum(nil)
}

// isHexOf reports whether a signature is a prefix, and then sum in hex.
func isHexOf(signature, prefix string, sum []byte) bool {
	digits, prefixed := strings.CutPrefix(signature, prefix)
	given, err := hex.DecodeString(digits)
	return prefixed && err == nil && hmac.Equal(given, sum)
}

// replayWindow is how far a signed time may be from this machine's. It is what both Stripe and Slack advise.
const replayWindow = 5 * time.Minute

func checkFresh(timestamp string) error {
	seconds, err := strconv.ParseInt(timestamp, 10, 64)
	if err != nil || time.Since(time.Unix(seconds, 0)).Abs() > replayWindow {
		return errors.New("the signature's time is over five minutes from this machine's, so it may be a replay; check the clock")
	}
	return nil
}

// typeOf returns the CloudEvents type for a sender's kind of event, or "" if it names none.
func typeOf(prefix, kind string) string {
	if kind == "" {
		return ""
	}
	return prefix + text.Line(kind, 100)
}

// formPayload returns the value of a form whose one field is payload, and any other body as it is.
func formPayload(body []byte) []byte {
	escaped, isForm := bytes.CutPrefix(body, []byte("payload="))
	if !isForm {
		return body
	}
	payload, err := url.QueryUnescape(string(escaped))
	if err != nil {
		return body
	}
	return []byte(payload)
}

// formAsJSON returns an object with the first value of each of a form's fields.
func formAsJSON(body []byte) []byte {
	form, _ := url.ParseQuery(string(body)) // It has the fields that are well formed.
	fields := map[string]string{}
	for name := range form {
		fields[name] = form.Get(name)
	}
	object, _ := text.JSON(fields) // Strings always encode.
	return object
}
