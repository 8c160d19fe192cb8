package plan

// This file has every number that steers a plan. Latencies are shares of the latency on the engine's
// own list, so 0.01 is one percent.

// The demand.

// outlooks are the scenarios that a plan is forecast on. A plan is no slower than the own list if it
// keeps the tolerance of each. The search minimises their sum, by weight.
var outlooks = [...]outlook{
	// The device time of the recorded steps bounds throughput, and rests on no model of the queue.
	asRecorded: {tolerance: 0.02, weight: 0.35},
	// The promise is about this one.
	usualLoad: {rate: 1, tolerance: 0, weight: 0.3},
	// A day has a night, slack hours and a peak. They may be a little slower.
	{rate: 0.1, tolerance: 0.035, weight: 0.07},
	{rate: 0.5, tolerance: 0.035, weight: 0.1},
	// The slowest requests are those that meet the largest batches, so the peak stands for p99 too.
	{rate: 1.3, tolerance: 0.025, weight: 0.15},
	// A surge fills the engine. Its speed then decides how soon the backlog is gone.
	{rate: 2, tolerance: 0.05, weight: 0.05},
	// Shapes that never ran only decide where the buckets go that safety needs anyway.
	anyShape: {tolerance: unlimited, weight: 0.01},
}

var (
	// familyTolerance is added to each tolerance for the costs that are only plausible. They are
	// extremes, and a real device lies between them.
	familyTolerance = 0.015
	// drift is how much batches and lengths vary from one day to the next, on a log scale. It keeps a
	// plan from fitting the accidents of one recording.
	drift = 0.15
	// lengthVariance is the variance of a sequence's length over the square of its mean. It is 1 for
	// exponential lengths and 0 for equal ones.
	lengthVariance = 0.5
	// maxUtilization and maxFeedback keep the model of the queue short of saturation, where batches
	// and latency would grow without bound.
	maxUtilization = 0.85
	maxFeedback    = 3.0
)

// draws is how many steps stand for each phase of a scenario: a hundred or more for each bucket.
const draws = 4096

// The space.
const (
	// axisGrowth is the spacing of candidate sizes. Buckets closer than this hardly differ in cost.
	axisGrowth = 1.03
	// popularShare is the share of the steps that makes a size a candidate, whatever the spacing.
	popularShare = 0.02
	// everySizeUpTo is the size up to which a list tries each one. Lists are cheap to solve.
	everySizeUpTo = 4096
	// maxListLength bounds the work on a list. No engine's own list is half as long.
	maxListLength = 256
	// maxCells bounds the memory of a plane to about 200 MB. Usual limits give 30,000 cells.
	maxCells = 1 << 20
	// maxGiven is the most buckets that are completed: a hundred times a usual own list.
	maxGiven = 20_000
	// maxPlanned is where a plan for a padding target stops growing.
	maxPlanned = 512
)

// The search. A price is the latency that a graph must save to be worth having.
var (
	// A survey lowers the price from highestPrice, at which only safety keeps a graph, by priceDecay a
	// stage. It ends at kneePrice or, with a budget to spend, at lowestPrice.
	highestPrice = 0.3
	priceDecay   = 0.6
	lowestPrice  = 2e-5
	// kneePrice is where more graphs stop paying.
	kneePrice = 0.001
	// negligible is a gain in latency that is worth no graph at all, even with budget to spare.
	negligible = 0.002
	// compilePrice is charged for a bucket that the previous set lacks. It is a tenth of what a graph
	// of a usual plan saves, so it only decides between near equals.
	compilePrice = 5e-4

	// surveyMoves and refineMoves are the lengths of one run of annealing, and refineRounds is how
	// often the search tries for one graph fewer.
	surveyMoves  = 5_000
	refineMoves  = 12_000
	refineRounds = 8
	// The first round aims firstReach of the way down to the smallest safe set, and each round that finds
	// nothing multiplies that by reachDecay.
	firstReach = 0.3
	reachDecay = 0.6
	// A run on more than usualBuckets is shortened in proportion, since each move then takes longer.
	usualBuckets = 24
	// The temperature falls from startHeat to endHeat, in units of the price.
	startHeat = 0.4
	endHeat   = 0.02
	// A broken bound on slowdown costs breachPrice graphs, and excessPrice times its excess on top. That
	// is a little more than dropping a graph saves, so a run can pass through unsafe sets but not stay.
	breachPrice = 1.2
	excessPrice = 5.0
	// tether is what holds a refinement near its size: straying by n graphs costs tether × n² graphs.
	tether = 0.15
	// emphasis multiplies the weight of a scenario or a cost on which a set was too slow.
	// One with ampleRoom to spare is divided by it.
	emphasis  = 1.6
	ampleRoom = 0.05
	// curveGrowth is the spacing of the sizes that are forecast, and nearby how many graphs away from
	// its size a refinement looks.
	curveGrowth = 1.04
	nearby      = 2.0
)

const (
	// sizeSteps is how finely sizes are told apart where graphs differ in seconds or bytes.
	sizeSteps = 4
	// coversPerCount bounds the partial covers that are kept for each number of buckets. More seldom
	// exist, and then hardly differ.
	coversPerCount = 8
)

// The choice.
const (
	// The previous set stays unless a new one has clearlyFewer of its graphs fewer, or is
	// clearlyFaster. Plans for two recordings of the same traffic differ by less.
	clearlyFewer  = 0.2
	clearlyFaster = 0.015
	// A replay is no slower if its mean and its p99 are within these. p99 rests on few requests.
	replayMeanTolerance = 0.002
	replayTailTolerance = 0.03
	// replayGrowth is how much a plan grows between replays, which are slow.
	replayGrowth = 1.1
)

// The warnings.
const (
	// Below these numbers of steps, the shares of the buckets are mostly chance.
	fewPrefills = 200
	fewDecodes  = 2000
	// Usage is pressed against a limit if pressedShare of its decodes are within that share of it.
	pressedShare = 0.05
)
