package plan

import "math"

// This file has every number that steers a plan. Latencies are shares of the latency on the engine's
// own list, so 0.01 is one percent.

var unlimited = math.Inf(1)

// outlooks are the scenarios that a plan is forecast on. A plan is no slower than the own list if it
// keeps the tolerance of each. The search starts out by minimising their sum, by weight.
var outlooks = [...]outlook{
	// The device time of the recorded steps rests on no model of the queue, so it is a check on the rest.
	asRecorded: {tolerance: 0.02, weight: 0.35},
	// The promise to be no slower is about this one.
	usualLoad: {rate: 1, tolerance: 0, weight: 0.3},
	// At night and in slack hours requests are quick anyway, so they may be a little slower.
	{rate: 0.1, tolerance: 0.035, weight: 0.07},
	{rate: 0.5, tolerance: 0.035, weight: 0.1},
	// The slowest requests are those that meet the largest batches, so the peak stands for p99 too.
	{rate: 1.3, tolerance: 0.005, weight: 0.15},
	// A surge fills the engine, whose speed then decides how soon the backlog is gone.
	{rate: 2, tolerance: 0.03, weight: 0.05},
	// Shapes that never ran only decide where the buckets go that safety needs anyway.
	anyShape: {tolerance: unlimited, weight: 0.01},
}

// The demand.
const (
	// A cost that is only plausible gets familyLeniency times each tolerance, and familyTolerance on top.
	// Such costs are extremes, and most real devices lie between them.
	familyLeniency  = 2
	familyTolerance = 0.02
	// familyMargin is the share of the allowed slowdown that a plan leaves unused on such a cost. Four
	// devices are only a sample, and a plan right at their bound breaks it on one that lies just outside.
	familyMargin = 0.08
	// drift is how much batches and lengths vary from one hour to the next, on a log scale. It keeps a
	// plan from fitting the accidents of one recording.
	drift = 0.2
	// lengthVariance is the variance of a sequence's length over the square of its mean. It lies halfway
	// between that of equal lengths and that of exponential ones.
	lengthVariance = 0.5
	// maxUtilization and maxFeedback keep the model of the queue short of saturation, where batches and
	// latency would grow without bound.
	maxUtilization = 0.85
	maxFeedback    = 3
	// draws is how many steps stand for each phase of a scenario: a hundred or so for each bucket.
	draws = 4096
)

// The space.
const (
	// axisGrowth is the spacing of candidate sizes. Buckets closer than this hardly differ in cost.
	axisGrowth = 1.03
	// popularShare is the share of the steps that makes a size a candidate, whatever the spacing.
	popularShare = 0.02
	// everySizeUpTo is the size up to which a list tries each one. Lists are cheap to solve.
	everySizeUpTo = 4096
	// sizeSteps is how finely one graph is divided where graphs differ in seconds or bytes.
	sizeSteps = 4
)

// The search. A price is the latency that a graph must save to be worth having.
const (
	// A survey lowers the price from highestPrice, at which only safety keeps a graph, by priceDecay a
	// stage. It ends just past kneePrice or, with a budget to spend, at lowestPrice.
	highestPrice = 0.3
	priceDecay   = 0.6
	lowestPrice  = 2e-5
	// annealMoves is the length of one run of annealing, and refineRounds is how often the search tries for
	// fewer graphs. Three times the moves, or more rounds, save under 1% of the graphs.
	annealMoves  = 5_000
	refineRounds = 8
	// The temperature of a run falls from startHeat to endHeat, in units of the price. Half or twice the
	// heat changes plans by under 1%.
	startHeat = 0.4
	endHeat   = 0.02
	// A broken ceiling costs breachPrice graphs, and excessPrice times its excess on top. That is a little
	// more than dropping a graph saves, so a run can pass through unsafe sets but does not stay.
	breachPrice = 1.2
	excessPrice = 5
	// emphasis multiplies the weight of a scenario or a cost on which a set was too slow, and divides that
	// of one with ampleRoom to spare. Larger steps overshoot.
	emphasis  = 1.6
	ampleRoom = 0.05
	// curveGrowth is the spacing of the sizes that a survey forecasts, and nearby is how many graphs to
	// either side of a size count as about that size.
	curveGrowth = 1.04
	nearby      = 2
)

// The choice.
const (
	// kneePrice is where more graphs stop paying: twenty of them then save under 1% of latency.
	kneePrice = 0.0005
	// A plan for latency has at most latencyShare of the own list's graphs, so that it still halves the
	// warmup. Where the own list is short already, it may still have latencyRoom more than the fewest.
	latencyShare = 0.5
	latencyRoom  = 8
	// negligible is a gain that is lost in the noise of a forecast, and so is worth no graph at all.
	negligible = 0.002
	// compilePrice is charged for a bucket that the previous set lacks. It is a tenth of what the last
	// graph of a usual plan saves, so it only decides between near equals.
	compilePrice = 5e-4
	// The previous set stays unless a new one has clearlyFewer of its graphs fewer, or is clearlyFaster.
	// Plans for two recordings of the same traffic differ by less.
	clearlyFewer  = 0.2
	clearlyFaster = 0.015
	// A replay is no slower if its mean and its p99 are within these. p99 rests on few requests.
	replayMeanTolerance = 0.002
	replayTailTolerance = 0.03
	// replayGrowth is how much a plan grows between replays, which are slow.
	replayGrowth = 1.1
)

// Bounds on the work.
const (
	// A run of annealing on more than usualBuckets is shortened in proportion, as each move takes longer.
	usualBuckets = 24
	// maxTightened is the largest layout whose buckets are lowered one by one, which takes quadratic time.
	maxTightened = 64
	// coversPerCount bounds the partial covers that are kept for each number of buckets. More seldom
	// exist, and then hardly differ.
	coversPerCount = 8
	// maxListLength is twice the length of any engine's own list of sizes.
	maxListLength = 256
	// maxCells keeps a plane within about 200 MB. Usual limits give 30,000 cells.
	maxCells = 1 << 20
	// maxGiven is the most buckets that are completed: a hundred times a usual own list.
	maxGiven = 20_000
	// maxPlanned is where a plan for a padding target stops growing, and the most buckets that a subset
	// tries to drop.
	maxPlanned = 512
)

// The warnings.
const (
	// Below these numbers of steps, the shares of the buckets are mostly chance.
	fewPrefills = 200
	fewDecodes  = 2000
	// Usage is pressed against a limit if pressedShare of its decodes are within that share of it.
	pressedShare = 0.05
)
