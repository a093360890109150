//! Arithmetic in GF(256), modulo x⁸ + x⁴ + x³ + x² + 1. Adding is XOR.

const REDUCTION: u8 = 0x1d;

pub(super) const fn multiply(mut a: u8, mut b: u8) -> u8 {
    let mut product = 0;
    while b > 0 {
        product ^= a * (b & 1);
        (a, b) = ((a << 1) ^ (REDUCTION * (a >> 7)), b >> 1);
    }
    product
}

/// Returns the multiplicative inverse of `a`, which must not be 0.
pub(super) const fn inverse(a: u8) -> u8 {
    INVERSES[a as usize]
}

/// The inverse of each element. The powers of x run through all elements but 0, and xⁿ times x²⁵⁵⁻ⁿ is 1.
static INVERSES: [u8; 256] = {
    let (mut powers, mut inverses, mut n) = ([1; 256], [0; 256], 1);
    while n < 256 {
        powers[n] = multiply(powers[n - 1], 2);
        n += 1;
    }
    while n > 0 {
        n -= 1;
        inverses[powers[n] as usize] = powers[255 - n];
    }
    inverses
};

/// For each factor, its products with every low nibble and with every high nibble. The product with a byte is the sum
/// of two entries, and one shuffle looks up a whole vector.
pub(super) static PRODUCTS: [[[u8; 16]; 2]; 256] = {
    let (mut products, mut index) = ([[[0; 16]; 2]; 256], 0);
    while index < 256 * 16 {
        let (factor, half) = (index / 16, index % 16);
        products[factor][0][half] = multiply(factor as u8, half as u8);
        products[factor][1][half] = multiply(factor as u8, (half << 4) as u8);
        index += 1;
    }
    products
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_a_field() {
        assert_eq!((multiply(0x80, 2), multiply(3, 7)), (0x1d, 9));
        for a in 1..=255 {
            assert_eq!(multiply(a, inverse(a)), 1);
            for b in 0..=255 {
                assert_eq!(multiply(a, b), multiply(b, a));
                assert_eq!(multiply(a, b ^ 0x53), multiply(a, b) ^ multiply(a, 0x53));
            }
        }
    }
}
