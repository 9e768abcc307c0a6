package main

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
)

// newSite serves the page, and passes the three requests that it makes on to Keel. The key stays here.
func newSite(keelURL, key string) (http.Handler, error) {
	target, err := url.Parse(keelURL)
	if err != nil {
		return nil, err
	}
	proxy := &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(target)
		r.Out.Header = http.Header{"Authorization": {"Bearer " + key}, "Keel-User": {r.In.Header.Get("Keel-User")}, "Content-Type": {"application/json"}}
	}}
	toKeel := func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set("Keel-User", visitor(w, r))
		proxy.ServeHTTP(w, r)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServer(http.Dir("public")))
	mux.HandleFunc("POST /v1/agents/shop/ui", toKeel)
	mux.HandleFunc("GET /v1/agents/shop/ui/{chat}/stream", toKeel)
	mux.HandleFunc("POST /v1/runs/{run}/cancel", toKeel)
	return http.NewCrossOriginProtection().Handler(mux), nil
}

// visitor stands in for your own sign-in. It gives each browser a secret cookie, and names the user by its hash.
func visitor(w http.ResponseWriter, r *http.Request) string {
	cookie, err := r.Cookie("visitor")
	if err != nil {
		cookie = &http.Cookie{Name: "visitor", Value: rand.Text(), Path: "/", HttpOnly: true, SameSite: http.SameSiteStrictMode}
		http.SetCookie(w, cookie)
	}
	hash := sha256.Sum256([]byte(cookie.Value))
	return fmt.Sprintf("visitor-%x", hash[:12])
}
