// The functions of `elementwise`, in the order of protocol/graph/general_signatures.py.
const uint RELU = 0, GELU = 1, GELU_TANH = 2, SIGMOID = 3, TANH = 4, EXP = 5, LOG = 6, SQRT = 7, ERF = 8;
const uint SIN = 9, COS = 10, FLOOR = 11, CEIL = 12, ROUND = 13, SOFTPLUS = 14, NEG = 15, ABS = 16, SIGN = 17;
const uint TO_F32 = 18, TO_I32 = 19, ADD = 20, SUB = 21, MUL = 22, DIV = 23, POW = 24, MIN = 25, MAX = 26;
const uint EQUAL = 27, LESS = 28, WHERE = 29, IDENTITY = 30;

#define NAN uintBitsToFloat(0x7FC00000u)

// Abramowitz and Stegun's formula 7.1.26.
float erf(float x) {
    const float t = 1.0 / (1.0 + 0.3275911 * abs(x));
    const float tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return sign(x) * (1.0 - tail * exp(-x * x));
}

float of_one(const uint function, float x) {
    if (isnan(x)) return x;
    switch (function) {
        case RELU: return max(x, 0.0);
        case GELU: return 0.5 * x * (1.0 + erf(x * 0.70710678));
        case GELU_TANH: return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x));
        case SIGMOID: return sigmoid(x);
        case TANH: return abs(x) < 0.01 ? x - x * x * x / 3.0 : tanh(clamp(x, -15.0, 15.0));
        case EXP: return exp(x);
        case LOG: return x < 0.0 ? NAN : x == 0.0 ? -INFINITY : log(x);
        case SQRT: return x < 0.0 ? NAN : sqrt(x);
        case ERF: return erf(x);
        case SIN: return sin(x);
        case COS: return cos(x);
        case FLOOR: return floor(x);
        case CEIL: return ceil(x);
        case ROUND: return roundEven(x);
        case SOFTPLUS: return max(x, 0.0) + log(1.0 + exp(-abs(x)));
        case NEG: return -x;
        case ABS: return abs(x);
        case SIGN: return sign(x);
    }
    return x;
}

// GLSL's pow is undefined for a negative base, and for 0 to the power of 0.
float power(float x, float y) {
    if (y == 0.0) return 1.0;
    if (y == 2.0) return x * x;
    if (x == 0.0) return y > 0.0 ? 0.0 : INFINITY;
    if (x > 0.0) return pow(x, y);
    return y != floor(y) ? NAN : (mod(y, 2.0) == 1.0 ? -1.0 : 1.0) * pow(-x, y);
}

float of_two(const uint function, float a, float b) {
    switch (function) {
        case ADD: return a + b;
        case SUB: return a - b;
        case MUL: return a * b;
        case DIV: return a / b;
        case POW: return power(a, b);
    }
    return isnan(a) || isnan(b) ? NAN : function == MIN ? min(a, b) : max(a, b);
}

int of_integers(const uint function, int a, int b) {
    switch (function) {
        case NEG: return -a;
        case ABS: return abs(a);
        case SIGN: return sign(a);
        case ADD: return a + b;
        case SUB: return a - b;
        case MUL: return a * b;
        case DIV: return b == 0 ? 0 : abs(a) / abs(b) * sign(a) * sign(b);
        case MIN: return min(a, b);
        case MAX: return max(a, b);
    }
    return a;
}
