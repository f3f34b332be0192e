"""A batch job asks a question that nobody sees."""

if __name__ == "__main__":
    print("the job is ready", flush=True)
    answer = input("overwrite the checkpoint? ")
