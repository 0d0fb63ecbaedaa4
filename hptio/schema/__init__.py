"""Objects to trees and back."""
