package bucketing

// Router sends each step to a bucket, and says what happens when there is none. The graph cache and
// the simulator both ask a Router, so they agree on every miss. It never changes, so it is safe for
// concurrent use.
type Router struct {
	rules   Rules
	buckets Set
	lookup  Lookup
}

// Route is where one step runs.
type Route struct {
	// Bucket is what the step is padded to.
	Bucket Shape
	// Index is the position of Bucket in [Router.Buckets], or -1 if the step missed them all.
	Index int
	// Eager means that the step missed and runs without a graph, so nothing is kept for it. After
	// any other miss, Bucket is compiled once and kept.
	Eager bool
}

// Missed reports whether the step has no bucket in the set.
func (r Route) Missed() bool { return r.Index < 0 }

// NewRouter returns the router of an engine that holds a loaded set.
func NewRouter(rules Rules, loaded Set) *Router {
	return &Router{rules: rules, buckets: loaded, lookup: rules.Lookup(loaded)}
}

// Buckets is the set that steps are padded to.
func (r *Router) Buckets() Set { return r.buckets }

// Index is [Route.Index] alone, for a caller that counts nanoseconds.
func (r *Router) Index(shape Shape) int { return r.lookup(shape) }

// Route says where a step of a valid shape runs. It does not allocate.
func (r *Router) Route(shape Shape) Route {
	if i := r.lookup(shape); i >= 0 {
		return Route{Bucket: r.buckets[i], Index: i}
	}
	bucket, compiles := r.rules.Fallback(shape)
	return Route{Bucket: bucket, Index: -1, Eager: !compiles}
}

// After returns the router for the steps that follow route. That is r itself, unless the engine
// has just compiled a bucket and [Traits.ReusesFallbacks].
func (r *Router) After(route Route) *Router {
	if !route.Missed() || route.Eager || !TraitsOf(r.rules).ReusesFallbacks {
		return r
	}
	return NewRouter(r.rules, r.buckets.Union(Set{route.Bucket}))
}
