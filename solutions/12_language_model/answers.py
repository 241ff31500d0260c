from autograder.proving import Answers
answers = Answers()
